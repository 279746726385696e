"""Measures the time and memory of calls and commands, for the benchmarks in this directory."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

INSTRUCTION_SETS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
# A child's peak memory includes that of its parent at the fork, so a small launcher starts it.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status not in (0, 1))
"""


def describe_processor():
    """Return the CPU's name, usable core count and relevant instruction sets. Linux only."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = info.get("flags", info.get("Features", "")).split()
    sets = ", ".join(name for name in INSTRUCTION_SETS if name in flags)
    return f"{info.get('model name', platform.machine())}, {len(os.sched_getaffinity(0))} cores, with {sets}"


def measure_seconds(function, repeat_count=1):
    """Return the minimum wall time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_python(*arguments):
    """Return the wall time in seconds and the peak memory in MB of a Python process."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    return tuple(map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))


def measure_command(*arguments):
    """Return the wall time in seconds and the peak memory in MB of a `neophobe` command."""
    return measure_python("-m", "neophobe", *arguments)
