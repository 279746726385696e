"""Measures the range detector on one core: time per frame, model size and memory. All data is simulated.

python benchmarks/ranges.py [BASELINE_DIRECTORY]

BASELINE_DIRECTORY contains a `scans.py` with a `ScanModel`, which is timed on the same scans.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from measurement import describe_processor

import neophobe
from neophobe.demo import simulation
from neophobe.demo.runs import CAMERA, FRAME_RATE, LIDAR, Segment, write_run
from neophobe.modalities import get_modality
from neophobe.recordings import Batch, Reader, ReadOptions, Stream

REPEAT_COUNT = 3


def measure_ms(function, inputs):
    """Return the lowest mean processor time per input, over REPEAT_COUNT passes."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        for value in inputs:
            function(value)
        durations.append(time.process_time() - start)
    return 1000 * min(durations) / len(inputs)


def measure_monitor_ms(model, inputs):
    monitor, steps = model.monitor(threads=1), iter(range(10**9))
    return measure_ms(lambda value: monitor.frame(value, next(steps) / FRAME_RATE), inputs)


def write_tunnel_run(directory, seconds, seed, topic):
    write_run(path := directory / f"run{seed}-{seconds}.mcap", [Segment(0, seconds, "rock")], seed, [topic])
    return path


def simulate_depth(seed):
    return (
        np.random.default_rng(seed).normal(np.linspace(3000, 600, 480)[:, None], 5, (480, 640)).astype("u2")
    )


class DepthRecording(Reader):
    """1,200 depth images, which is more than a model keeps."""

    def _open(self):
        self.streams = {"depth": Stream("depth", "range", "simulated")}

    def _read(self, streams, pixels):
        for step in range(1200):
            frame = get_modality("range").create_frame("depth", step / 10, simulate_depth(step))
            yield Batch(frame.time, [frame] if streams else [])


def measure_baseline_ms(baseline_directory, scans):
    sys.path.insert(0, baseline_directory)
    from scans import ScanModel

    ranges = np.minimum([scan.ranges[0, ::2] for scan in scans], simulation.MAX_DEPTH)
    angles = np.linspace(scans[0].geometry.first_angle, scans[0].geometry.last_angle, ranges.shape[1])
    baseline = ScanModel(np.resize(ranges, (3000, ranges.shape[1])), angles, simulation.MAX_DEPTH)
    return measure_ms(lambda scan: (baseline.score_envelope(scan), baseline.score_free_space(scan)), ranges)


def main(directory):
    print(describe_processor())
    model = neophobe.learn([write_tunnel_run(directory, 900, seed, LIDAR) for seed in range(4)], threads=1)
    model.save(directory / "model")
    print(
        f"A model of an hour of scans at {FRAME_RATE} Hz: {(directory / 'model').stat().st_size / 1e6:.1f} MB"
    )
    random = np.random.default_rng(9)
    scans = [simulation.simulate_scan(0.07 * np.sin(step / 8), None, random) for step in range(300)]
    print(f"A scan of 541 beams, through Monitor: {measure_monitor_ms(model, scans):.2f} ms")
    for baseline_directory in sys.argv[1:]:
        print(f"The baseline's two scores: {measure_baseline_ms(baseline_directory, scans):.2f} ms")
    model.check(write_tunnel_run(directory, 2, 9, LIDAR))  # so that imports are not counted below
    for seconds in 60, 240:
        path = write_tunnel_run(directory, seconds, 9, LIDAR)
        tracemalloc.start()
        model.check(path)
        print(f"Peak memory to check {seconds} s: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()
    depth_model = neophobe.learn(DepthRecording(Path("depth"), ReadOptions()), threads=1)
    depth_ms = measure_monitor_ms(depth_model, [simulate_depth(9000 + step) for step in range(50)])
    print(f"A 640x480 depth image: {depth_ms:.2f} ms")
    camera_model = neophobe.learn([write_tunnel_run(directory, 3, seed, CAMERA) for seed in range(2)])
    images = [
        simulation.render_image(step / 10, "rock", (0, 0), 1).repeat(2, 0).repeat(2, 1) for step in range(20)
    ]
    print(f"A 640x480 camera frame: {measure_monitor_ms(camera_model, images):.1f} ms")


with tempfile.TemporaryDirectory() as temporary_directory:
    main(Path(temporary_directory))
