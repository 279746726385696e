"""Thread counts are validated, and a forked child, tested in a new process, never hangs."""

import subprocess
import sys
from pathlib import Path

import pytest
from joints import write_joint
from synthetic import render_scene, write_images

from neophobe import NeophobeError
from neophobe.support.compute import Cores

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="Python forks by default only on Linux")

PROGRAM = """
import multiprocessing, sys, neophobe
sys.path.append(sys.argv[1])
model = neophobe.learn(sys.argv[2], method=sys.argv[3:], threads=2)
child = multiprocessing.get_context("fork").Process(target=lambda: model.check(sys.argv[2], threads=2))
child.daemon = True
child.start()
child.join(60)
print(child.exitcode)
"""


def run_forked(*arguments):
    command = [sys.executable, "-c", PROGRAM, Path(__file__).parents[1], *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@requires_fork
def test_forked_child_checks_after_threaded_image_learning(tmp_path):
    assert (
        run_forked(write_images(tmp_path, [render_scene(2, step, 16) for step in range(24)]), "red").stdout
        == "0\n"
    )


@requires_fork
def test_forked_child_raises_instead_of_deadlock_after_polars_use(tmp_path):
    process = run_forked(write_joint(tmp_path / "run.csv"))
    assert process.stdout == "1\n" and 'get_context("spawn")' in process.stderr


@pytest.mark.parametrize("create_cores", [Cores.create_for_throughput, Cores.create_for_latency])
def test_negative_thread_count_is_rejected(create_cores):
    with pytest.raises(NeophobeError, match=r"`threads`.*not -1"):
        create_cores(-1)
