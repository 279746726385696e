"""A modality from another package works in every layer, with no change to neophobe."""

import json
import sys
from zipfile import ZipFile

import pytest
from mcap.writer import Writer
from toy_modality import MESSAGE_TYPE, METHOD, SpectrumModality
from typer.testing import CliRunner

import neophobe
from neophobe.cli import app
from neophobe.modalities import get_modalities, register_modality
from neophobe.recordings.ros import get_standard_definition, serialize_message

ENTRY_POINTS = """
[neophobe.modalities]
spectrum = toy_modality:SpectrumModality
[neophobe.detectors]
spectrum = toy_modality:METHOD
"""
MODALITY, TOPIC = SpectrumModality(), "/motor/spectrum"


def write_spectra(path, seed, anomalous_steps=()):
    """Write 6 s at 10 Hz."""
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start(profile="ros2")
        schema = writer.register_schema(
            MESSAGE_TYPE, "ros2msg", get_standard_definition(MESSAGE_TYPE).encode()
        )
        channel = writer.register_channel(TOPIC, "cdr", schema)
        for step in range(60):
            frame = MODALITY.create_frame(TOPIC, 0.0, MODALITY.simulate(seed, step, step in anomalous_steps))
            stamp = 10**18 + step * 10**8
            writer.add_message(
                channel, stamp, serialize_message(*MODALITY.encode_message(frame.payload), stamp), stamp
            )
        writer.finish()
    return path


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def reset_registry():
    get_modalities.cache_clear()
    yield
    get_modalities.cache_clear()


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """Installs the plug-in's entry points, and learns from recordings with default options."""
    (metadata := tmp_path / "site/toy-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(metadata.parent)
    runs = [write_spectra(tmp_path / f"good{seed}.mcap", seed) for seed in range(3)]
    neophobe.learn(runs).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def faulty_run(tmp_path):
    return write_spectra(tmp_path / "faulty.mcap", 9, range(30, 40))


def test_registered_modality_passes_check_detector():
    register_modality(MODALITY)
    model = neophobe.check_detector(METHOD)
    assert model.schema.frame_streams == {"spectrum": "spectrum"}


def test_check_reports_the_anomaly_with_its_preview(model_path, faulty_run, tmp_path):
    assert run_command("check", model_path, faulty_run, "-o", tmp_path / "out").exit_code == 1
    results = tmp_path / "out/faulty"
    (event,) = json.loads((results / "events.json").read_text())["events"]
    assert (event["detector"], event["stream"], round(event["start"])) == ("vibration", TOPIC, 3)
    report = (results / "report.html").read_text("utf-8")
    assert "a peak in bin 20" in report and "data:image/jpeg" in report
    with ZipFile(results / "evidence.zip") as archive:
        (clip,) = [
            json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("clip.json")
        ]
    assert len(clip) > 5


def test_live_replay_raises_the_event_and_the_black_box_reproduces_it(model_path, faulty_run, tmp_path):
    options = "--speed", 20, "--no-drops", "-o", tmp_path / "box"
    lines = run_command("watch", model_path, faulty_run, *options).stdout.splitlines()
    assert [(event["detector"], round(event["start"])) for event in map(json.loads, lines)] == [
        ("vibration", 3)
    ] * 2
    (clip,) = (tmp_path / "box").glob("*.mcap")
    (event,) = neophobe.load(model_path).check(clip).events
    assert event.explanation.text == "a peak in bin 20"


def test_monitor_validates_and_scores_values(model_path):
    monitor = neophobe.load(model_path).monitor()
    alarms = [monitor.frame(MODALITY.simulate(9, step, step >= 5), step / 10).alarm for step in range(10)]
    assert not any(alarms[:5]) and alarms[-1]
    with pytest.raises(neophobe.NeophobeError, match="32 bins"):
        monitor.frame([1.0], 1.0)


def test_inspect_and_injection_use_the_modality(model_path, faulty_run, tmp_path):
    (recording,) = json.loads(run_command("inspect", faulty_run, "--json").stdout)
    assert recording["streams"][0]["kind"] == "spectrum"
    run_command(
        "eval", model_path, write_spectra(tmp_path / "new.mcap", 8), "--inject", "-o", tmp_path / "eval"
    )
    (smallest,) = json.loads((tmp_path / "eval/figures.json").read_text())["smallest_seen"]
    assert (smallest["fault"], smallest["size"]) == ("peak", 1.0)


def test_model_of_an_uninstalled_modality_raises_a_clear_error(model_path):
    sys.path.pop(0)  # monkeypatch restores the list
    get_modalities.cache_clear()
    with pytest.raises(neophobe.NeophobeError, match="'spectrum', which needs another package"):
        neophobe.load(model_path, [METHOD])
