"""Seeded mutation fuzzing of the bag containers, the SQLite page scanner and the message definitions.

    PYTHONPATH=tests python -m recordings.bags.fuzzer FIRST_SEED SEED_COUNT

Each input must yield data or NeophobeError within the limits on memory and CPU time. Failures are printed.
"""

import itertools
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from recordings import factories
from recordings.factories import COMPRESSED, IMAGE, JOINT_STATE, serialize_message

from neophobe.errors import NeophobeError
from neophobe.recordings.ros import MessageDecoder, get_standard_definition
from neophobe.survey import select, survey

MEMORY_LIMIT_BYTES = 2 << 30
CPU_LIMIT_S = 5  # per input

RAW_IMAGE = {"height": 1, "width": 2, "step": 6, "encoding": "rgb8", "data": bytes(6)}
ROWS = sorted(
    factories.make_arm_messages(20)
    + [
        ("/sonars", "sensor_msgs/msg/Range", i / 100, {"header": {"frame_id": "ab"[i % 2]}})
        for i in range(12)
    ]
    + [("/raw", IMAGE, 0.1, RAW_IMAGE), ("/large", COMPRESSED, 0.1, {"data": b"x" * 5000})]
    + [("/drive", "acme/msg/Drive", i / 10, {"spares": [{"note": "x" * i}]}) for i in range(2)],
    key=lambda row: row[2],
)
WRITERS = {
    "plain.bag": factories.write_ros1,
    "lz4.bag": partial(factories.write_ros1, compression="LZ4"),
    "zstd.mcap": factories.write_mcap,
    "plain.mcap": partial(factories.write_mcap, compression="NONE", enable_crcs=False, chunk_size=2000),
    "unchunked.mcap": partial(factories.write_mcap, use_chunking=False),
    "intact.db3": factories.write_db3,
    "truncated.db3": factories.write_db3,
}
IDL = """module a { module msg { const uint32 N = 2; typedef double pair[N]; enum Mode { ON, OFF };
@verbatim (text="b") struct B { sequence<a::msg::C, 3> items; pair values; string<8> name; Mode mode; };
struct C { long id; }; }; };"""
DEFINITIONS = [
    (
        JOINT_STATE,
        "ros2msg",
        get_standard_definition(JOINT_STATE),
        serialize_message(JOINT_STATE, ROWS[0][3]),
    ),
    (IMAGE, "ros2msg", get_standard_definition(IMAGE), serialize_message(IMAGE, RAW_IMAGE)),
    ("a/msg/B", "ros2idl", IDL, b"\0\1\0\0" + bytes(32)),
]
TOKENS = [
    *"[]{}()<>;=@#/\"'\n", "[]", "[0]", "[2]", "[999999999]", "string", "string[]", "float64[]", "int8",
    "wstring", "Header", "a::msg::B", "sensor_msgs/JointState", "sequence<", "const", "typedef", "-1",
    "1e999", "name",
]  # fmt: skip


def generate_mutated_bytes(original, generator):
    """Overwrite, copy or delete a few ranges. Offsets favor nonzero bytes, which hold the structure."""
    data = bytearray(original)
    offsets = [match.start() for match in re.finditer(rb"[^\0 x]", original)]
    for _ in range(generator.choice([1, 1, 2, 8])):
        offset, size = generator.choice(offsets), generator.choice([1, 1, 2, 4, 8, 64])
        source = generator.choice(offsets)
        data[offset : offset + size] = generator.choice(
            [
                generator.randbytes(size),
                bytes(size),
                b"\xff" * size,
                b"\x7f" * size,
                data[source : source + size],
                b"",
            ]
        )
    return bytes(data[: generator.randrange(len(data) + 1)] if generator.random() < 0.1 else data)


def generate_mutated_text(original, generator):
    """Replace, prefix or repeat a few tokens."""
    tokens = re.findall(r"\w+|\W", original)
    for _ in range(generator.choice([1, 1, 2, 5])):
        index, new = generator.randrange(len(tokens)), generator.choice(TOKENS)
        tokens[index] = generator.choice([new, new + tokens[index], "", new * 40, tokens[index] * 500])
    return "".join(tokens)


def check_mutated_container(path, original, generator):
    path.write_bytes(generate_mutated_bytes(original, generator))
    loaded = factories.LoadedRecording(path)
    select([survey(loaded.recording)])
    decode_frames(loaded.frames)


def check_mutated_definition(type_name, encoding, text, message, generator):
    decoder = MessageDecoder("/t", type_name, generate_mutated_text(text, generator), encoding)
    messages = [
        (0.0, message),
        (1.0, generate_mutated_bytes(message, generator)),
        (2.0, b"\0\1\0\0" + bytes(64)),
    ]
    decoder.samples(messages)
    decode_frames(decoder.frames(messages))


def decode_frames(frames):
    for frame in frames:
        with suppress(NeophobeError):
            frame.decode()


def create_targets(directory):
    targets = {}
    for name, write in WRITERS.items():
        original = write(directory / name, ROWS).read_bytes()
        if name == "truncated.db3":  # a page count beyond the file's size selects the page scanner
            original = original[:28] + b"\0\0\1\0" + original[32:]
        targets[name] = partial(check_mutated_container, directory / name, original)
    return targets | {
        definition[0]: partial(check_mutated_definition, *definition) for definition in DEFINITIONS
    }


class CpuLimitError(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


def raise_cpu_limit_error(signal_number, frame):
    raise CpuLimitError


def main():
    first_seed, seed_count = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, raise_cpu_limit_error)
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory:
        targets = create_targets(Path(directory))
        for seed, name in itertools.product(range(first_seed, first_seed + seed_count), targets):
            signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
            try:
                with suppress(NeophobeError):
                    targets[name](random.Random(seed))
            except (Exception, CpuLimitError):
                failure_count += 1
                print(f"{name}, seed {seed}: {traceback.format_exc(limit=-2)}")
    print(f"{seed_count * len(targets)} inputs, {failure_count} failures")


if __name__ == "__main__":
    main()
