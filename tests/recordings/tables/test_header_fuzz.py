"""Seeded fuzzing of table headers, in a child process whose memory and processor time are capped.

For a longer search: python tests/recordings/tables/test_header_fuzz.py DIRECTORY FIRST_SEED SEED_COUNT
"""

import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from neophobe.errors import NeophobeError
from neophobe.recordings import ReadOptions, find_recordings, open_recording

HEADERS = [
    "time,a,b",
    "Date,Time,load",
    "time,name,position,effort",
    "stamp.sec,stamp.nanosec,id,value",
    "%time,field.name0,field.name1,field.position0,field.position1",
    "",
]
CELLS = [
    "{time}",
    "{index}",
    "{parity}",
    "j{parity}",
    "1.5",
    '"[1, {index}]"',
    "2024-03-01",
    "10:00:{index:02}",
    "",
]
TOKENS = [
    *',;\t| \n\r"#[]()*^$\0\ufeff\u2212\u0663',
    *[
        "time",
        "t_ms",
        "name0",
        "1,250",
        "1e999",
        "nan",
        "-",
        "9" * 30,
        "1700000000",
        "['a']",
        '""',
        "25:61:61",
        "[1, 2,",
        "(1 ",
        "a.",
        "1 ",
    ],
]
OPTIONS = [{}, {}, {"rate": 10}, {"time_unit": "ms"}, {"source_column": "name"}, {"split_by": "id"}]
MEMORY_LIMIT_BYTES = 3 << 30


def generate_table(generator):
    """Return a table of random column types, with tokens inserted or repeated mostly in its first lines."""
    header = generator.choice(HEADERS)
    cells = generator.choices(CELLS, k=header.count(",") + 1 if header else 5)
    template = ",".join(["{time}", *cells[1:]] if generator.random() < 0.7 else cells)
    rows = [
        template.format(time=index // 2 / 10, index=index, parity=index % 2)
        for index in range(generator.choice([1, 2, 30]))
    ]
    text = "\n".join([header, *rows, ""]).replace(",", generator.choice(",,,;\t "))
    for _ in range(generator.randrange(5)):
        start = int(len(text) * generator.random() ** 3)
        insertion = generator.choice(TOKENS) * generator.choice([0, 1, 1, 1, 2, 3000, 40_000])
        text = text[:start] + insertion + text[start + generator.choice([0, 0, 1, 5]) :]
    return text


def run_seeds(directory, seeds):
    for seed in seeds:
        print(seed, flush=True)
        generator, path = random.Random(seed), directory / "table.csv"
        path.write_bytes(generate_table(generator).encode())
        options = ReadOptions(**generator.choice(OPTIONS))
        with suppress(NeophobeError):
            recording = open_recording(find_recordings([path], options)[0], options)
            assert list(recording.batches(["table"]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")
def test_random_headers_give_data_or_neophobe_error(tmp_path):
    environment = {
        **os.environ,
        "POLARS_MAX_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }
    command = [sys.executable, __file__, tmp_path, "0", "200"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (process.returncode, process.stdout.split()[-1]) == (0, "199"), process.stderr


if __name__ == "__main__":
    import resource

    first_seed, seed_count = map(int, sys.argv[2:])
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30 + seed_count // 10,) * 2)
    run_seeds(Path(sys.argv[1]), range(first_seed, first_seed + seed_count))
