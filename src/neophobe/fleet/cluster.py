"""Runs jobs on a Dask cluster whose workers share the client's paths to recordings and results."""

from __future__ import annotations

import queue
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import Any

from neophobe.errors import NeophobeError
from neophobe.fleet.jobs import WORKER_DIED, Job, JobResult, run_job
from neophobe.model import Model
from neophobe.persistence.serialization import State
from neophobe.recordings.remote import parse_path, remove_idle_downloads
from neophobe.results.directory import is_intact
from neophobe.results.summary import Summary, compute_code_digest

try:
    import distributed
    from distributed.comm.addressing import get_address_host_port
except ImportError:
    raise NeophobeError("--cluster needs Dask. Install neophobe with the extra `cluster`.") from None

CONNECT_TIMEOUT_S = 10
NO_WORKER_TIMEOUT_S = 30  # allows a nanny or a job scheduler to restart a worker
POLL_INTERVAL_S = 1


class ModelPlugin(distributed.WorkerPlugin):
    """Sends the model once to each worker, including those that join or restart later."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.code_digest = compute_code_digest()

    def setup(self, worker: Any) -> None:
        self.model = Model.from_state(self.state) if self.code_digest == compute_code_digest() else None

    def teardown(self, worker: Any) -> None:
        remove_idle_downloads()


def _run_on_worker(plugin_name: str, job: Job) -> Summary | str:
    worker = distributed.get_worker()
    plugin = worker.plugins[plugin_name]
    assert isinstance(plugin, ModelPlugin)
    if plugin.model is None:
        return f"{job.path} was not checked: the worker {worker.address} has another version of neophobe."
    # Parsing an address again discards the directory listings that this worker has cached.
    return run_job(plugin.model, replace(job, path=parse_path(str(job.path))))


def run_on_cluster(
    address: str, warn: Callable[[str], None], model: Model, jobs: Sequence[Job]
) -> Iterator[JobResult]:
    try:
        get_address_host_port(address)  # a client would retry a malformed address until its timeout
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NeophobeError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
    plugin_name = f"neophobe-{secrets.token_hex(8)}"
    with client:
        try:
            client.register_plugin(ModelPlugin(model.to_state()), name=plugin_name)
            if not client.nthreads():
                warn(f"The cluster at {address} has no workers. Waiting for a worker to join.")
                client.wait_for_workers(1)
            killed_jobs = []
            for job, result in _submit_jobs(client, plugin_name, jobs):
                if result is None:
                    killed_jobs.append(job)
                else:
                    yield job, result
            # Dask blames every task that was assigned to a dying worker, so each is retried alone.
            for job in killed_jobs:
                ((_, result),) = _submit_jobs(client, plugin_name, [job])
                yield job, result or f"{job.path} was not checked: {WORKER_DIED}"
        except ImportError as error:
            raise NeophobeError(f"The cluster at {address} needs neophobe installed: {error}") from error
        except (CancelledError, OSError) as error:
            raise NeophobeError(
                f"Lost the connection to the cluster at {address}. Rerun the command to resume."
            ) from error
        finally:
            with suppress(Exception):  # the scheduler may be gone
                client.unregister_worker_plugin(plugin_name)


def _submit_jobs(
    client: Any, plugin_name: str, jobs: Sequence[Job]
) -> Iterator[tuple[Job, Summary | str | None]]:
    """Yield each job as it completes. The result is None if Dask gave up because its workers died."""
    absolute_jobs = list(map(_make_paths_absolute, jobs))
    futures = client.map(_run_on_worker, [plugin_name] * len(jobs), absolute_jobs, pure=False)
    jobs_by_key = {future.key: job for future, job in zip(futures, jobs, strict=True)}
    completed = distributed.as_completed(futures, loop=client.loop).queue
    for _ in jobs:
        future = _wait_for_future(client, completed)
        job = jobs_by_key[future.key]
        try:
            result = future.result()
        except distributed.KilledWorker:
            result = None
        future.release()  # otherwise Dask recomputes it if its worker is lost
        if isinstance(result, Summary) and not is_intact(job.directory, result):
            result = f"The result of {job.path} is not in {job.directory}. All workers must share that path."
        yield job, result


def _wait_for_future(client: Any, completed: queue.Queue[Any]) -> Any:
    """Return the next future in `completed`. Raise if the cluster has no worker for `NO_WORKER_TIMEOUT_S`."""
    deadline = time.monotonic() + NO_WORKER_TIMEOUT_S
    while True:
        with suppress(queue.Empty):
            return completed.get(timeout=POLL_INTERVAL_S)
        if client.nthreads():
            deadline = time.monotonic() + NO_WORKER_TIMEOUT_S
        elif time.monotonic() > deadline:
            raise NeophobeError(
                f"The cluster has had no workers for {NO_WORKER_TIMEOUT_S} s. Restart them, and rerun the "
                "command to resume."
            )


def _make_paths_absolute(job: Job) -> Job:
    """Return `job` with absolute paths, because a worker has a different working directory."""
    reading = job.options.reading
    if reading:
        reading = replace(reading, message_paths=tuple(path.absolute() for path in reading.message_paths))
    options = replace(job.options, reading=reading)
    return Job(job.path.absolute(), job.directory.absolute(), options, job.extras)
