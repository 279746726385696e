"""Serves a watch's state as Prometheus metrics."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    SummaryMetricFamily,
)
from prometheus_client.metrics_core import Metric

from neophobe.errors import NeophobeError
from neophobe.live.context import LiveEvent
from neophobe.live.watcher import Watcher

DEFAULT_HOST = "127.0.0.1"


class MetricsServer:
    """A component of a `Watcher`. Values are read at each scrape, so scoring does no work for it."""

    def __init__(self, watcher: Watcher, address: str) -> None:
        """`address` is the value of `--metrics`: "PORT" or "HOST:PORT"."""
        match = re.fullmatch(r"(?:\[?([^\[\]]+)\]?:)?(\d{1,5})", address, re.ASCII)
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise NeophobeError(f"--metrics takes PORT or HOST:PORT, with PORT 1 to 65535, not '{address}'.")
        self._host, self._port = match[1] or DEFAULT_HOST, int(match[2])
        self._watcher, self._version = watcher, version("neophobe")
        # Counters start at 0, so that Prometheus's `increase` includes the first event.
        self._event_counts = Counter(dict.fromkeys(watcher.get_status().alarms, 0))
        watcher.bus.listeners.append(self._count_event)

    def __enter__(self) -> None:
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(self._port, self._host, registry)
        except (OSError, UnicodeError) as error:
            raise NeophobeError(f"Cannot serve --metrics on {self._host}:{self._port}: {error}.") from error

    def __exit__(self, *exception_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _count_event(self, event: LiveEvent) -> None:
        self._event_counts[event.detector] += event.end is None

    def collect(self) -> Iterator[Metric]:
        """Yield the current values, for `prometheus_client`."""
        watcher, status = self._watcher, self._watcher.get_status()
        identity = {"robot": watcher.robot, "model": watcher.model_id, "version": self._version}
        yield InfoMetricFamily("neophobe", "The robot, the model and neophobe's version.", identity)
        yield GaugeMetricFamily("neophobe_ready", "Every stream is healthy and being scored.", status.ready)
        yield GaugeMetricFamily("neophobe_paused", "The watch is paused.", status.paused)
        for family_class, name, description, values in (
            (GaugeMetricFamily, "alarm", "An event is open, or there is no valid input.", status.alarms),
            (GaugeMetricFamily, "score", "The latest score. 1 is the threshold.", status.scores),
            (CounterMetricFamily, "events", "Events that have started.", dict(self._event_counts)),
        ):
            family = family_class(f"neophobe_{name}", description, labels=["detector"])
            for detector, value in values.items():
                family.add_metric([detector], value)
            yield family
        items = CounterMetricFamily("neophobe_items", "Frames or samples.", labels=["stream", "outcome"])
        delays = SummaryMetricFamily("neophobe_delay_seconds", "From arrival to score.", labels=["stream"])
        for stream, queue in watcher.inputs.queues.items():
            for outcome, count in asdict(queue.counts).items():
                items.add_metric([stream, outcome], count)
            delays.add_metric([stream], queue.latency.count, queue.latency.total_s)
        yield from (items, delays)
