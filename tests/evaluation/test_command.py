"""`neophobe eval`, end to end."""

import json
import os
from xml.etree import ElementTree

import pytest
from PIL import Image
from synthetic import TINY_PATCH_AE, paint_hazard, render_scene, simulate_motion, write_images, write_table
from typer.testing import CliRunner

import neophobe
from neophobe.cli import app

MARKUP_LABEL = "<b>[red]jam|&"


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arm")
    neophobe.learn([write_table(directory / f"good{n}.csv", *simulate_motion(n)) for n in range(5)]).save(
        directory / "model"
    )
    write_table(directory / "fine.csv", *simulate_motion(8, seconds=30))
    times, values = simulate_motion(9)
    values[200:300, 2] += 8
    write_table(directory / "bad.csv", times, values)
    return directory


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    directory = tmp_path_factory.mktemp("camera")
    good = write_images(directory / "good", [render_scene(0, step) for step in range(40)])
    neophobe.learn(good, threads=1, method="patch-ae", settings=TINY_PATCH_AE).save(directory / "model")
    write_images(directory / "test/normal", [render_scene(0, step) for step in range(50, 60)])
    write_images(directory / "test/box", [paint_hazard(render_scene(0, step)) for step in range(60, 66)])
    return directory


def evaluate(output_directory, *arguments):
    result = CliRunner().invoke(
        app, ["eval", *map(str, arguments), "-o", str(output_directory)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads((output_directory / "figures.json").read_text()), result.output


def test_labels_produce_metrics_a_table_and_plots(arm, tmp_path):
    rows = [
        "recording,start,end,label",
        "bad,0,999,normal",
        f"bad,4,6,{MARKUP_LABEL}",
        "fine,0,20,normal",
        "fine,20,22,unseen",
    ]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    figures, output = evaluate(
        tmp_path, arm / "model", arm / "bad.csv", arm / "fine.csv", "--labels", tmp_path / "labels.csv"
    )
    signals = figures["detectors"][0]
    assert signals["by_label"][MARKUP_LABEL]["auroc"] > 0.95
    assert (signals["caught"], signals["events"]) == (1, 2)
    assert signals["normal_seconds"] == pytest.approx(4 + 5 + 20)
    assert MARKUP_LABEL in output and "best F1*" in output
    assert MARKUP_LABEL in "".join(ElementTree.parse(tmp_path / "roc.svg").getroot().itertext())
    assert r"\<b\>\[red\]jam\|\&" in (tmp_path / "tables.md").read_text()


@pytest.mark.extended
def test_class_directories_weight_every_frame(camera, tmp_path):
    figures, _ = evaluate(tmp_path, camera / "model", "--labels", camera / "test")
    hazard = figures["detectors"][0]
    assert (hazard["auroc"], hazard["caught"], list(hazard["by_label"])) == (pytest.approx(1), 1, ["box"])
    assert hazard["normal_seconds"] == pytest.approx(1.0)


def test_injection_finds_the_smallest_fault_in_signals(arm, tmp_path):
    figures, _ = evaluate(
        tmp_path, arm / "model", arm / "fine.csv", "--inject", "--fault", "bias", "--trials", 8
    )
    scores = [result["median_score"] for result in figures["injected"]]
    assert scores == sorted(scores) and len(scores) == 4
    assert figures["injected"][-1]["share_seen"] == 1
    assert figures["smallest_seen"][0]["size"] <= 1
    assert not figures["warnings"]


@pytest.mark.extended
def test_injection_writes_examples_and_warns_of_training_data(camera, tmp_path):
    figures, _ = evaluate(tmp_path, camera / "model", camera / "good", "--inject", "--trials", 6)
    largest = {result["fault"]: result for result in figures["injected"]}
    assert list(largest) == ["cable", "tape", "object", "mist", "dirty-lens"]
    assert largest["dirty-lens"]["auroc"] == 1
    assert "learned from good" in figures["warnings"][0]
    with Image.open(tmp_path / "examples.jpg") as sheet:
        assert sheet.height > sheet.width > 1200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --labels"),
        (["--inject", "--fault", "rust"], "no fault 'rust'"),
        (["--inject", "--fault", "cable"], "no detector for the fault cable"),
        (["--inject", "--to", "1"], "1.5 s of learned signals"),
        (["--labels", "late.csv"], "seconds from each recording's start"),
    ],
)
def test_invalid_arguments_raise_a_clear_error(arm, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "late.csv").write_text("recording,start,end,label\nfine,1700000000,1700000009,normal")
    with pytest.raises(neophobe.NeophobeError, match=message):
        evaluate(tmp_path, arm / "model", arm / "fine.csv", *arguments)


@pytest.mark.parametrize(
    ("row", "expected_text"), [("bda,5,6,jam", "bda"), ("bad,500,600,jam", "from 500 to 600 s")]
)
def test_unmatched_fault_is_reported_and_counts_as_missed(arm, tmp_path, row, expected_text):
    rows = ["recording,start,end,label", "bad,0,3,normal", "bad,4,6,jam", "fine,1,2,jam", row]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    arguments = arm / "model", arm / "bad.csv", "--labels", tmp_path / "labels.csv"
    figures, output = evaluate(tmp_path, *arguments)
    assert "1 of 2, 1 not judged" in output and expected_text in " ".join(figures["warnings"])
    assert "fine" not in output  # a sibling of the given recording
    assert ("1 of 1" in evaluate(tmp_path, *arguments, "--to", 10)[1]) == row.startswith("bad")


def test_ascii_terminal_receives_escaped_text(arm, tmp_path, command):
    rows = ["recording,start,end,label", "bad,0,3,normal", "bad,4,5,câble", "bad,5,6,jam"]
    (tmp_path / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    ascii_environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = command(
        "eval", arm / "model", arm / "bad.csv", "--labels", tmp_path / "labels.csv", env=ascii_environment
    )
    assert process.returncode == 0 and "c\\xe2ble" in process.stdout
