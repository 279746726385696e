"""Measures the time to read, learn and check recordings of a 7-joint arm. The data is simulated.

    python benchmarks/reading.py long [--minutes 6] [--long-minutes 60]
    python benchmarks/reading.py short [--files 500]

`long` compares a 1 kHz MCAP with a rosbags loop and measures peak memory. It exits 1 on a missed target.
`short` compares many files of 5 s with one file of the same total duration. By default both run.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from mcap.writer import Writer
from measurement import describe_processor, measure_command, measure_python, measure_seconds
from rosbags.highlevel import AnyReader

from neophobe.recordings import open_recording
from neophobe.recordings.ros import get_standard_definition, load_standard_types

RATE_HZ, JOINT_COUNT = 1000, 7
TOPIC, TYPE = "/joint_states", "sensor_msgs/msg/JointState"
START_NS = 1_700_000_000 * 10**9
REPEAT_COUNT = 3
SHORT_DURATION_S, SHORT_RATE_HZ = 5, 25
READ_SCRIPT = f"""
import pathlib, sys
from neophobe.recordings import open_recording
for batch in open_recording(pathlib.Path(sys.argv[1])).batches(["{TOPIC}"]):
    pass
"""


def write_arm(path: Path, duration_s: float, seed: int, rate: int = RATE_HZ) -> Path:
    """Write `duration_s` seconds of a periodic 4 s motion with Gaussian noise."""
    types, generator = load_standard_types().types, np.random.default_rng(seed)
    header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "base_link")
    zero_message = types[TYPE](
        header, [f"joint_{joint}" for joint in range(JOINT_COUNT)], *np.zeros((3, JOINT_COUNT))
    )
    template = np.frombuffer(load_standard_types().serialize_cdr(zero_message, TYPE), np.uint8)
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start("ros2")
        schema = writer.register_schema(TYPE, "ros2msg", get_standard_definition(TYPE).encode())
        channel = writer.register_channel(TOPIC, "cdr", schema)
        for second in range(round(duration_s)):
            timestamps = START_NS + second * 10**9 + np.arange(rate) * (10**9 // rate)
            phase = (second + np.arange(rate)[:, None] / rate) * np.pi / 2 + np.arange(JOINT_COUNT)
            messages = np.tile(template, (rate, 1))
            messages[:, 4:12] = np.column_stack(np.divmod(timestamps, 10**9)).astype("<u4").view(np.uint8)
            end = len(template)  # effort, velocity and position, each after 8 bytes of length and padding
            for values in (-5 * np.sin(phase), np.cos(phase) * np.pi / 2, np.sin(phase)):
                noisy = values + generator.normal(0, 0.01, values.shape)
                messages[:, end - 8 * JOINT_COUNT : end] = noisy.view(np.uint8)
                end -= 8 * JOINT_COUNT + 8
            for timestamp, message in zip(timestamps.tolist(), messages, strict=True):
                writer.add_message(channel, timestamp, message.tobytes(), timestamp)
        writer.finish()
    return path


def read_with_rosbags(path: Path) -> float:
    """Return the last effort, which must equal that of `read_arrays`."""
    with AnyReader([path]) as reader:
        for connection, _, payload in reader.messages():
            message = reader.deserialize(payload, connection.msgtype)
    return message.effort[-1]


def read_arrays(path: Path) -> float:
    for batch in open_recording(path).batches([TOPIC]):
        (samples,) = batch.samples
    return samples.values[-1, -1]


def measure_best_times(*jobs: Callable[[], object]) -> list[float]:
    """Return the minimum seconds of each job over interleaved repetitions."""
    return np.min([[measure_seconds(job) for job in jobs] for _ in range(REPEAT_COUNT)], axis=0).tolist()


def report_target(line: str, is_met: bool) -> bool:
    print(line if is_met else f"{line}  MISSED", flush=True)
    return is_met


def run_long_case(directory: Path, minutes: float, long_minutes: float) -> bool:
    model = directory / "arm.neophobe"
    training_paths = [write_arm(directory / f"good{seed}.mcap", 60, seed) for seed in (1, 2)]
    measure_command("learn", *training_paths, "-o", model)
    short_path = write_arm(directory / "short.mcap", 60 * minutes, 3)
    if read_with_rosbags(training_paths[0]) != read_arrays(training_paths[0]):
        sys.exit("The two readers disagree.")

    def measure_read(path: Path) -> float:
        return measure_python("-c", READ_SCRIPT, path)[1]

    def measure_check(path: Path) -> float:
        return measure_command("check", model, path, "-o", directory / "out", "--no-report", "--again")[1]

    rosbags_s, read_s, check_s = measure_best_times(
        lambda: read_with_rosbags(short_path),
        lambda: read_arrays(short_path),
        lambda: measure_check(short_path),
    )
    print(f"{round(60 * minutes) * RATE_HZ:,} messages, {os.cpu_count()} cores, best of {REPEAT_COUNT}")
    print(f"rosbags loop: {rosbags_s:.2f} s")
    targets_met = [
        report_target(
            f"into arrays: {read_s:.2f} s, {rosbags_s / read_s:.1f} times as fast (target 4)",
            rosbags_s >= 4 * read_s,
        ),
        report_target(
            f"whole check: {check_s:.2f} s, {rosbags_s / check_s:.2f} times as fast (target 4)",
            rosbags_s >= 4 * check_s,
        ),
    ]
    long_path = write_arm(directory / "long.mcap", 60 * long_minutes, 4)
    for job in (measure_read, measure_check):
        short_mb, long_mb = job(short_path), job(long_path)
        sizes = f"{short_mb:.0f} MB for {minutes:g} minutes, {long_mb:.0f} MB for {long_minutes:g}"
        targets_met.append(
            report_target(
                f"peak memory of {job.__name__}: {sizes} (target: within 10%)",
                long_mb <= 1.1 * short_mb,
            )
        )
    return all(targets_met)


def write_table(bag: Path, path: Path) -> None:
    samples_list = [samples for batch in open_recording(bag).batches([TOPIC]) for samples in batch.samples]
    rows = np.vstack([np.column_stack([part.times, part.values]) for part in samples_list])
    pl.DataFrame(rows, ["time", *samples_list[0].channels], orient="row").write_csv(path, float_precision=5)


def run_short_case(directory: Path, file_count: int) -> None:
    for suffix in ("mcap", "csv"):
        (directory / suffix).mkdir()
    for seed in range(file_count):
        bag = write_arm(directory / f"mcap/{seed}.mcap", SHORT_DURATION_S, seed, SHORT_RATE_HZ)
        write_table(bag, directory / f"csv/{seed}.csv")
    write_table(
        write_arm(directory / "one.mcap", SHORT_DURATION_S * file_count, 0, SHORT_RATE_HZ),
        directory / "one.csv",
    )
    print(f"{file_count} files of {SHORT_DURATION_S} s at {SHORT_RATE_HZ} Hz, {os.cpu_count()} cores")
    for suffix in ("mcap", "csv"):
        model, paths = directory / f"{suffix}.neophobe", (directory / f"one.{suffix}", directory / suffix)
        learn_times = [measure_command("learn", path, "-o", model)[0] for path in paths]
        check_times = [measure_command("check", model, path, "-o", f"{path}-results")[0] for path in paths]
        parallel_s = measure_command(
            "check", model, paths[1], "-o", directory / f"{suffix}-shared", "--jobs", 2
        )[0]
        cases = {
            "learn": learn_times,
            "check, with reports": check_times,
            "the same, --jobs 2": (check_times[0], parallel_s),
        }
        for name, (single_s, multiple_s) in cases.items():
            print(
                f"{suffix}, {name}: {multiple_s:.1f} s, {multiple_s / single_s:.1f} times as long", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", nargs="?", choices=["long", "short"])
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--long-minutes", type=float, default=60)
    parser.add_argument("--files", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if args.case != "long":
            run_short_case(Path(temporary_directory), args.files)
        if args.case != "short" and not run_long_case(
            Path(temporary_directory), args.minutes, args.long_minutes
        ):
            sys.exit(1)


if __name__ == "__main__":
    print(describe_processor())
    main()
