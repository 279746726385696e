"""Worker processes and a real Dask cluster produce the results of one process, even if a worker dies."""

from contextlib import suppress

import pytest
from clusters import start_cluster
from joints import (
    EFFORT,
    read_output_files,
    run_command,
    save_joint_model,
    start_command,
    wait_until,
    write_joint,
)

from neophobe.errors import NeophobeError

psutil = pytest.importorskip("psutil")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    for number in range(5):
        write_joint(root / f"logs/{number}.csv", number, [(4, 5, EFFORT, number)], seconds=400)
    (root / "logs/broken.mcap").write_bytes(b"no bag")
    arguments = ("check", save_joint_model(root), root / "logs", "-o")
    with start_command(
        *arguments, root / "sequential"
    ) as check:  # a subprocess, because BLAS threads affect rounding
        check.communicate(timeout=200)
    assert check.returncode == 2
    return arguments, read_output_files(root / "sequential")


def filter_busy(processes):
    """Return the processes that are checking a recording."""
    busy_processes = []
    for process in processes:
        with suppress(psutil.Error):
            if any(file.path.endswith("scores.csv") for file in process.open_files()):
                busy_processes.append(process)
    return busy_processes


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.extended
def test_process_pool_recovers_from_killed_worker(fleet, tmp_path):
    arguments, expected = fleet
    with start_command(*arguments, tmp_path, "--jobs", 2) as check:
        wait_until(lambda: filter_busy(psutil.Process(check.pid).children()))[0].kill()
        output_text = check.communicate(timeout=200)[0]
    assert check.returncode == 2 and output_text.count("Error") == 1, output_text
    assert read_output_files(tmp_path) == expected


@pytest.mark.extended
def test_recording_that_kills_every_worker_fails_alone(fleet, tmp_path):
    model = fleet[0][1]
    small = write_joint(tmp_path / "small.csv")
    large = write_joint(tmp_path / "large.csv", seconds=1500)
    with start_command("check", model, large, small, "-o", tmp_path / "out", "--jobs", 2) as check:

        def kill_workers_on_large_recording():
            for worker in filter_busy(psutil.Process(check.pid).children()):
                with suppress(psutil.Error):
                    if any(
                        file.position > 100_000
                        for file in worker.open_files()
                        if file.path.endswith("scores.csv")
                    ):
                        worker.kill()
            return check.poll() is not None

        wait_until(kill_workers_on_large_recording)
        output_text = check.stdout.read()
    assert (
        check.returncode == 2
        and "large.csv was not checked" in output_text
        and "small: all normal" in output_text
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir() if path.is_dir()) == ["small"]


@pytest.mark.extended
def test_workers_exit_when_parent_is_killed(fleet, tmp_path):
    with start_command(*fleet[0], tmp_path, "--jobs", 2) as check:
        worker = wait_until(lambda: filter_busy(psutil.Process(check.pid).children()))[0]
        check.kill()
    assert wait_until(lambda: has_exited(worker))


@pytest.mark.extended
def test_dask_cluster_recovers_from_killed_worker(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # as Dask's nanny does; threads affect rounding
    arguments, expected = fleet
    with (
        start_cluster(tmp_path, 2, "--no-nanny", "--nthreads", "1") as (address, workers),
        start_command(*arguments, tmp_path / "out", "--cluster", address) as check,
    ):
        wait_until(lambda: filter_busy(workers))[0].kill()
        output_text = check.communicate(timeout=200)[0]
    assert check.returncode == 2 and output_text.count("Error") == 1, output_text
    assert read_output_files(tmp_path / "out") == expected


# Simulates a native crash on one recording, while the others are in progress on the same worker.
CRASHING_PRELOAD = """
import os, time
from neophobe.fleet import cluster, jobs

def run_or_crash(model, job):
    time.sleep(0.5 if job.path.stem == "fatal" else 1.5)
    return os._exit(1) if job.path.stem == "fatal" else jobs.run_job(model, job)

cluster.run_job = run_or_crash
"""


@pytest.mark.extended
def test_recording_that_kills_its_dask_worker_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")  # saves six restarts
    for seed, name in enumerate(("first", "fatal", "last")):
        write_joint(tmp_path / f"logs/{name}.csv", seed)
    (tmp_path / "crash.py").write_text(CRASHING_PRELOAD)
    arguments = ("check", save_joint_model(tmp_path), tmp_path / "logs", "-o", tmp_path / "out")
    with (
        start_cluster(tmp_path, 1, "--nthreads", "3", "--preload", "crash.py") as (address, _),
        start_command(*arguments, "--cluster", address) as check,
    ):
        try:
            output_text = check.communicate(timeout=200)[0]
        finally:
            check.kill()
    assert check.returncode == 2 and output_text.count("Error") == 1, output_text
    assert "fatal.csv was not checked" in output_text and "3 recordings: 2 normal" in output_text


@pytest.mark.extended
def test_loss_of_all_dask_workers_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "crash.py").write_text(CRASHING_PRELOAD)
    arguments = (
        "check",
        save_joint_model(tmp_path),
        write_joint(tmp_path / "fatal.csv"),
        "-o",
        tmp_path / "out",
    )
    with start_cluster(tmp_path, 1, "--no-nanny", "--preload", "crash.py") as (address, _):
        monkeypatch.setattr("neophobe.fleet.cluster.NO_WORKER_TIMEOUT_S", 1)
        with pytest.raises(NeophobeError, match="has had no workers"):
            run_command(*arguments, "--cluster", address)
