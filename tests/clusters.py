"""A real Dask cluster on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest
from joints import wait_until


@contextmanager
def start_cluster(directory, worker_count, *worker_options):
    """Yield the scheduler's address, and the workers as `psutil.Process` objects."""
    pytest.importorskip("distributed")
    psutil = pytest.importorskip("psutil")
    scheduler_file = directory / "scheduler.json"
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

    def kill_process_tree(root):
        with suppress(psutil.NoSuchProcess):
            for process in [root, *root.children(recursive=True)]:
                process.kill()

    with ExitStack() as stack:

        def start_dask(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *options, "--scheduler-file", scheduler_file]
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))
            stack.callback(kill_process_tree, root := psutil.Process(process.pid))
            return root

        start_dask("scheduler", "--port", "0")
        workers = [
            start_dask("worker", *worker_options, "--local-directory", ".") for _ in range(worker_count)
        ]
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
        yield json.loads(scheduler_file.read_text())["address"], workers
