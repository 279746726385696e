"""Runs a watch and prints its events and status, without ever blocking on standard output or error."""

import io
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stderr, redirect_stdout
from queue import SimpleQueue
from typing import TextIO, cast

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from neophobe.cli.terminal import (
    EXIT_ERROR,
    EXIT_EVENTS,
    EXIT_NORMAL,
    get_console,
    print_coverage_gaps,
    print_error,
    print_line,
    print_warning,
    sanitize_text,
)
from neophobe.errors import NeophobeError
from neophobe.live.context import LogMessage, Source
from neophobe.live.queues import InputQueue
from neophobe.live.replay import ReplaySource
from neophobe.live.watcher import Watcher
from neophobe.support.formatting import format_count, format_duration

FLUSH_TIMEOUT_S = 3.0  # after a signal, for a reader that is blocked
MAX_PENDING_LINES = 10_000
STATE_COLORS = {"normal": "green", "alarm": "red"}  # other states are yellow
BAR_WIDTH = 10  # characters on each side of the threshold


class NonBlockingWriter(io.TextIOBase):
    """Queues text, and writes it to `stream` on a separate thread."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None], max_pending: float) -> None:
        """Writes are dropped while `max_pending` earlier ones are queued."""
        self._stream, self._on_error, self._max_pending = stream, on_error, max_pending
        self._queue: SimpleQueue[str | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._drain, name="neophobe", daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return self._queue.qsize()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        if text and self.pending_count < self._max_pending:
            self._queue.put(text)
        return len(text)

    def finish(self, has_timed_out: Callable[[], bool]) -> bool:
        """Wait until all text is written or `has_timed_out()`. Return whether all was written."""
        self._queue.put(None)
        self._thread.join(0.2)
        while self._thread.is_alive() and not has_timed_out():
            self._thread.join(0.05)
        return not self._thread.is_alive()

    def _drain(self) -> None:
        while (text := self._queue.get()) is not None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError as error:
                self._on_error(error)


def run_watch(watcher: Watcher, source: Source) -> int:
    """Run until the source ends, SIGINT or SIGTERM, and return the exit status."""
    exit_status, flush_deadline, has_warned = EXIT_ERROR, math.inf, False

    def request_stop(*_: object) -> None:
        nonlocal flush_deadline
        if flush_deadline == math.inf:  # `timeout` and launch files send two signals at once
            flush_deadline = time.monotonic() + FLUSH_TIMEOUT_S
            if not watcher.stop_event.is_set():
                watcher.stop_event.set()

    def has_timed_out() -> bool:
        return time.monotonic() > flush_deadline

    def handle_write_error(error: OSError) -> None:
        nonlocal has_warned
        if isinstance(error, BrokenPipeError):  # the reader has exited, as `head` does
            watcher.stop_event.set()
        elif not has_warned:
            has_warned = True
            print_warning(f"Events cannot be written to standard output: {error.strerror}.")

    stdout = NonBlockingWriter(sys.stdout, handle_write_error, math.inf)
    stderr = NonBlockingWriter(sys.stderr, lambda error: None, MAX_PENDING_LINES)
    with ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, request_stop))
        stack.enter_context(redirect_stdout(cast(TextIO, stdout)))
        stack.enter_context(redirect_stderr(cast(TextIO, stderr)))
        try:
            event_count = _print_events(watcher, source, stdout)
            exit_status = _print_totals(watcher, source, event_count)
        except Exception as error:
            request_stop()
            if not stdout.finish(has_timed_out):  # the process exits below, before `main` can print it
                print_error(str(error))
            raise
        finally:
            flush_results = [writer.finish(has_timed_out) for writer in (stdout, stderr)]
            if not all(flush_results):
                os._exit(exit_status)  # a normal exit would block on the reader
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would retry at exit, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return exit_status


def _print_events(watcher: Watcher, source: Source, stdout: NonBlockingWriter) -> int:
    """Run the watch, and return the number of events."""
    event_count = 0
    open_keys: set[tuple[str, str]] = set()  # the detector and stream of each printed start without an end
    watcher.bus.log(f"Watching {source.name}.")
    with _show_status(watcher, source.name):
        for item in watcher.run(source):
            if isinstance(item, LogMessage):
                print_warning(item.text) if item.is_warning else print_line(item.text, stderr=True)
                continue
            event_count += item.end is None
            key = item.detector, item.stream
            # An end is printed exactly if its start was.
            if key in open_keys or (item.end is None and stdout.pending_count < MAX_PENDING_LINES):
                open_keys ^= {key}
                print(f"{item.to_line()}\n", end="", flush=True)
            else:
                watcher.bus.warn_once("Standard output is blocked, so events are being omitted from it.")
    return event_count


def _print_totals(watcher: Watcher, source: Source, event_count: int) -> int:
    """Print the counts and a replay's coverage gaps, and return the exit status."""
    queues = watcher.inputs.queues
    if not event_count and not any(queue.counts.scored or queue.counts.skipped for queue in queues.values()):
        raise NeophobeError(f"None of the learned streams came from {source.name}.")
    duration = format_duration(watcher.clock.get_time())
    print_line(
        f"{format_count(event_count, 'event') if event_count else 'No event'} in {duration}.", stderr=True
    )
    for name, queue in queues.items():
        print_line(f"  {name}: {_format_counts(queue)}", stderr=True)
    gaps = source.list_coverage_gaps(watcher.monitor.coverage) if isinstance(source, ReplaySource) else []
    print_coverage_gaps(gaps, "which `check` lists", stderr=True)
    return EXIT_EVENTS if event_count or gaps else EXIT_NORMAL


def _format_counts(queue: InputQueue) -> str:
    counts, latency = queue.counts, queue.latency
    text = f"{format_count(counts.scored, queue.item_name)} scored, {counts.dropped:,} dropped"
    optional_counts = {"skipped": counts.skipped, "undecodable": counts.undecodable}
    text += "".join(f", {count:,} {label}" for label, count in optional_counts.items() if count)
    if latency.count:
        mean_ms, max_ms = 1000 * latency.total_s / latency.count, 1000 * latency.max_s
        text += f"; mean delay {mean_ms:,.0f} ms, max {max_ms:,.0f} ms"
    return text


def _show_status(watcher: Watcher, source_name: str) -> AbstractContextManager[object]:
    if not get_console(stderr=True).is_terminal:
        return nullcontext()
    return Live(
        get_renderable=lambda: _render_status(watcher, source_name),
        console=get_console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


def _render_status(watcher: Watcher, source_name: str) -> Group:
    status = watcher.get_status()
    heading = Text.assemble(
        (f" {status.state.upper()} ", f"bold reverse {STATE_COLORS.get(status.state, 'yellow')}"),
        sanitize_text(f" {source_name}, {format_duration(watcher.clock.get_time())}"),
    )
    table = Table.grid(padding=(0, 2))
    for detector, is_on in status.alarms.items():
        score = status.scores.get(detector)
        bar = ("█" * round(min(score or 0, 2) * BAR_WIDTH)).ljust(2 * BAR_WIDTH, "·")
        cells = ("", "") if score is None else (f"{score:.2f}", f"{bar[:BAR_WIDTH]}|{bar[BAR_WIDTH:]}")
        detail = status.explain(detector) or (
            "waiting for data" if is_on else status.details.get(detector, "")
        )
        table.add_row(detector, *cells, Text(sanitize_text(detail)), style="red" if is_on else "")
    count_lines = [
        Text(sanitize_text(f"{name}: {_format_counts(queue)}"), "dim")
        for name, queue in watcher.inputs.queues.items()
    ]
    return Group(heading, table, *count_lines)
