"""Runs jobs in local worker processes.

The standard library's pools are unsuitable: they break or hang when a single process dies.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from neophobe.fleet.jobs import WORKER_DIED, Job, JobResult, run_job
from neophobe.model import Model
from neophobe.persistence.serialization import State

MAX_ATTEMPTS = 2


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # fork would copy locks that libraries hold
        self.pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve_jobs, args=(child_pipe,), daemon=True)
        self._process.start()
        child_pipe.close()

    def send(self, message: State | Job) -> None:
        with suppress(OSError):  # a dead worker is detected when its result is read
            self.pipe.send(message)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def run_in_processes(max_workers: int, model: Model, jobs: Sequence[Job]) -> Iterator[JobResult]:
    state = model.to_state()
    pending = deque((job, 1) for job in jobs)
    tasks: dict[_Worker, tuple[Job, int] | None] = {}  # the running job and its attempt number
    try:
        while pending or any(tasks.values()):
            worker_count = min(max_workers, len(pending) + sum(map(bool, tasks.values())))
            for worker in [_Worker() for _ in range(worker_count - len(tasks))]:
                tasks[worker] = None
                worker.send(state)
            for worker in [worker for worker, task in tasks.items() if not task][: len(pending)]:
                worker.send(pending[0][0])
                tasks[worker] = pending.popleft()
            ready = wait([worker.pipe for worker, task in tasks.items() if task])
            finished = [(worker, task) for worker, task in tasks.items() if task and worker.pipe in ready]
            for worker, (job, attempt) in finished:
                try:
                    result, tasks[worker] = worker.pipe.recv(), None
                except (EOFError, OSError):
                    worker.stop()
                    del tasks[worker]
                    if attempt < MAX_ATTEMPTS:
                        pending.appendleft((job, attempt + 1))
                        continue
                    result = f"{job.path} was not checked: {WORKER_DIED}"
                yield job, result
    finally:
        for worker in tasks:
            worker.stop()


def _serve_jobs(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and stops the workers
    # Polars reads this on import, and would otherwise start a thread for every core.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        model = Model.from_state(pipe.recv())
        while True:
            pipe.send(run_job(model, pipe.recv()))


def _wait_for_parent_exit() -> NoReturn:
    """Terminate this process when its parent exits."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
