import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from joints import run_command
from live import robot
from live.robot import CAMERA, spawn_watch
from prometheus_client.parser import text_string_to_metric_families

from neophobe import NeophobeError
from neophobe.live.metrics import MetricsServer
from neophobe.live.watcher import Watcher, WatchOptions


def fetch_metrics(port):
    """Return each sample's value, keyed by its name and its label values in the order of the label names."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *map(sample.labels.get, sorted(sample.labels))): sample.value for sample in samples}


def test_metrics_report_alarms_scores_counts_and_identity(camera_model, port, tmp_path):
    bag, name = robot.write_bag(tmp_path / "run.mcap", 30, red=(0.3, 30)), 'amr "9"\n'
    with spawn_watch(camera_model, bag, "--metrics", port, "--robot", name) as watch:
        event = watch.wait_for_event("start", "hazard")
        metrics = fetch_metrics(port)
        assert watch.stop() == 1
    assert [key[1:3] for key in metrics if key[0] == "neophobe_info"] == [(event["model"], name)]
    assert metrics["neophobe_alarm", "hazard"] == metrics["neophobe_events_total", "hazard"] == 1
    assert metrics["neophobe_score", "hazard"] == pytest.approx(250 / 255 / 0.6)
    assert (
        metrics["neophobe_items_total", "received", CAMERA]
        >= metrics["neophobe_items_total", "scored", CAMERA]
        > 0
    )
    assert metrics["neophobe_delay_seconds_count", CAMERA] > 0


def test_watch_without_data_is_in_alarm_and_not_ready(camera_model, port):
    with MetricsServer(Watcher(camera_model, WatchOptions()), str(port)):
        metrics = fetch_metrics(port)
    assert (metrics["neophobe_ready",], metrics["neophobe_alarm", "hazard"]) == (0, 1)
    assert metrics["neophobe_events_total", "hazard"] == 0


@pytest.mark.parametrize(("prefix", "expected_host"), [("", "127.0.0.1"), ("127.0.0.2:", "127.0.0.2")])
def test_server_binds_only_loopback_unless_a_host_is_given(camera_model, port, prefix, expected_host):
    with (server := MetricsServer(Watcher(camera_model, WatchOptions()), f"{prefix}{port}")):
        assert server._server.server_address == (expected_host, port)


def test_port_in_use_is_an_error(camera_model, good_bag):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(NeophobeError, match="--metrics on"),
    ):
        run_command("watch", camera_model, good_bag, "--metrics", listener.getsockname()[1])
