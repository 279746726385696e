"""Checks a simulated run natively and on two emulated Arm processors, and compares. arm.sh runs it."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import neophobe

# ONNX Runtime has other kernels for a processor with int8 dot products. Here are part numbers and features.
PROCESSORS = {
    "cortex-a72": ("0xd08", "fp asimd"),  # Raspberry Pi 4
    "cortex-a76": ("0xd0b", "fp asimd fphp asimdhp asimdrdm asimddp"),  # Raspberry Pi 5
}
# Relative to max(score, threshold). The encoder quantizes to bytes, and may round a few values differently.
TOLERANCES = {"hazard": 0.05, "place": 0.05, "signals": 1e-4}
MAX_FPS = 0.5  # two frames, since each takes seconds under the emulator


def prepare_inputs(directory):
    from neophobe.demo.runs import Segment, write_run

    good = [directory / f"good{seed}.mcap" for seed in range(3)]
    for seed, path in enumerate(good):
        write_run(path, [Segment(0, 4.5, "rock")], seed)
    faults = [Segment(0.5, 1.5, "obstacle"), Segment(1.5, 2.2, "joint fault")]
    write_run(directory / "run.mcap", [Segment(0, 2.9, "rock"), *faults], 7)
    neophobe.learn(places={"tunnel": good}).save(directory / "robot.neophobe")


def check_run(directory):
    result = neophobe.load(directory / "robot.neophobe").check(
        directory / "run.mcap", threads=1, max_fps=MAX_FPS
    )
    rows = {name: result.scores.filter(detector=name) for name in TOLERANCES}
    return {
        "machine": platform.machine(),
        "events": [[event.detector, event.stream, event.start, event.end] for event in result.events],
        "times": {name: detector_rows["time"].to_list() for name, detector_rows in rows.items()},
        "scores": {name: detector_rows["score"].to_list() for name, detector_rows in rows.items()},
    }


def check_emulated(processor, venv, directory):
    """QEMU looks for each of the program's files under `root` first."""
    (root := directory / processor).mkdir()
    for name in ("lib", "lib64", "usr"):
        (root / name).symlink_to(venv / "aarch64-conda-linux-gnu/sysroot" / name)
    # QEMU 7 shows the host's /proc/cpuinfo, at which ONNX Runtime crashes.
    part, features = PROCESSORS[processor]
    entry = f"Features: {features}\nCPU implementer: 0x41\nCPU architecture: 8\nCPU part: {part}"
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(
        "".join(
            f"processor: {number}\n{entry}\nCPU variant: 0x0\nCPU revision: 0\n\n"
            for number in range(os.cpu_count())
        )
    )
    source = Path(__file__).resolve().parents[1] / "src"
    line = ["qemu-aarch64", "-cpu", processor, "-L", root, "-E", f"LD_LIBRARY_PATH={venv / 'lib'}"]
    line += [
        "-E",
        f"PYTHONPATH={source}:{venv / 'wheels'}",
        venv / "bin/python",
        "-s",
        __file__,
        "--check",
        directory,
    ]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def compare_processors(venv):
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        prepare_inputs(directory := Path(name))
        expected = check_run(directory)
        assert {"hazard", "signals"} <= {event[0] for event in expected["events"]}, expected["events"]
        results = pool.map(lambda processor: check_emulated(processor, venv, directory), PROCESSORS)
        for processor, actual in zip(PROCESSORS, results, strict=True):
            assert actual["machine"] == "aarch64"
            assert actual["events"] == expected["events"], (processor, actual["events"], expected["events"])
            assert actual["times"] == expected["times"], processor
            for detector, tolerance in TOLERANCES.items():
                expected_scores, actual_scores = (
                    np.array(result["scores"][detector]) for result in (expected, actual)
                )
                difference = (np.abs(actual_scores - expected_scores) / np.maximum(expected_scores, 1)).max()
                print(f"{processor}: the scores of {detector} differ by at most {difference:.1e}")
                assert difference <= tolerance
            print(f"{processor}: the same {len(expected['events'])} events")


if sys.argv[1] == "--check":
    print(json.dumps(check_run(Path(sys.argv[2]))))
else:
    compare_processors(Path(sys.argv[1]))
