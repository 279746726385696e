"""`neophobe reproduce`, on synthetic copies of the data sets' layouts."""

import json

import numpy as np
import pytest
from synthetic import (
    paint_hazard,
    render_scene,
    simulate_motion,
    write_images,
    write_narrow_resnet,
    write_table,
)
from typer.testing import CliRunner

from neophobe.cli import app
from neophobe.errors import NeophobeError
from neophobe.evaluation.reproduce import telemetry
from neophobe.evaluation.reproduce.hazards import DataSet
from neophobe.evaluation.reproduce.places import (
    compute_accuracies,
    compute_sequence_medians,
    find_best_threshold,
)

pytestmark = pytest.mark.extended


def reproduce(paper, directory, *options, **settings):
    output_directory = directory.parent / "out"
    sets = [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]
    result = CliRunner().invoke(
        app,
        ["reproduce", paper, str(directory), "-o", str(output_directory), "--threads=1", *options, *sets],
        catch_exceptions=False,
    )
    assert result.exit_code == 0, result.output
    return json.loads((output_directory / "figures.json").read_text()), output_directory


def write_hazards_data_set(root, labels, labels_file="frames_labels.csv"):
    name = "{:06d}_512_512.jpg"
    write_images(root / "train_set", [render_scene(0, step) for step in range(12)], name)
    write_images(root / "validation_set", [render_scene(0, step) for step in range(20, 23)], name)
    views = [render_scene(0, 30 + step) for step in range(len(labels))]
    write_images(
        root / "test_set",
        [paint_hazard(rgb) if label == 2 else rgb for rgb, label in zip(views, labels, strict=True)],
        name,
    )
    (root / labels_file).parent.mkdir(exist_ok=True)
    (root / labels_file).write_text(
        "frame_id,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels))
    )
    return root


def test_hazards_gives_table_1_and_figure_4(tmp_path):
    write_hazards_data_set(tmp_path / "data/Factory", [0, 2, 1, 0, 2, 1, 0])
    figures, output_directory = reproduce(
        "hazards",
        tmp_path / "data",
        "--default",
        filters=2,
        bottleneck=1,
        samples=160,
        batch=8,
        patches=4,
        rate=0.01,
    )
    result = figures["data_sets"]["Factory"]
    assert list(result["table1"]) == ["S8", "S4", "S2", "S1", "default"]
    assert list(result["table1"]["S8"]) == ["all", "mist", "tape"]
    assert result["table1"]["default"]["tape"] == 1 > result["table1"]["default"]["mist"]
    assert result["patches"]["4"]["auc"] == result["table1"]["S2"]["all"]
    assert result["filters"]["2"]["auc"] == result["table1"]["S8"]["all"]
    assert list(result["bottleneck"]) == ["1", "2", "4", "8"]
    assert {"figure4a.svg", "figure4b.svg", "figure4c-top.svg", "figure4c-bottom.svg"} <= {
        p.name for p in output_directory.iterdir()
    }


def test_version_2_has_other_labels(tmp_path):
    first = write_hazards_data_set(tmp_path / "1", [0, 2, 3])
    second = write_hazards_data_set(tmp_path / "2", [0, 2, 19], "metadata/frames_labels.csv")
    assert DataSet.read(first, "Corridors").classes == {2: "cellophane", 3: "cable"}
    assert DataSet.read(second, "Corridors").classes == {2: "cable", 19: "clutter"}
    (first / "test_set/000000_512_512.jpg").unlink()
    with pytest.raises(NeophobeError, match="3 labels for 2 test images"):
        DataSet.read(first, "Corridors")


def test_places_gives_the_matrices_figure_9_and_table_10(tmp_path):
    for camera, part, rooms in [
        ("GOPRO", "train", 2),
        ("GOPRO", "test1", 2),
        ("RobotPiCamera", "train", 3),
        ("RobotPiCamera", "test2", 2),
    ]:
        for number, room in enumerate(["Corridor1", "D3A", "F102"][:rooms]):
            steps = range(10) if part == "train" else range(20, 25)
            write_images(
                tmp_path / f"data/DataSet_{camera}_RGB_{part}/{room}_RGB",
                [render_scene(number, n) for n in steps],
                "{:08d}.png",
            )
    figures, output_directory = reproduce(
        "places",
        tmp_path / "data",
        "--default",
        weights=write_narrow_resnet(tmp_path / "w"),
        epochs=30,
        trees=20,
    )
    matrices = {
        (entry["run"], entry["method"], entry["sequence"]): entry["accuracy"] for entry in figures["matrices"]
    }
    assert len(matrices) == 2 * 5 * 5
    for method in ("resnet-ae", "resnet-ocsvm", "default"):
        assert matrices["RobotPiCamera test2", method, "all"] == {
            "Corridor1": {"D3A": 1},
            "D3A": {"Corridor1": 1},
        }
    assert "best on the test runs of RobotPiCamera" in (output_directory / "tables.md").read_text()
    assert (output_directory / "figure9-resnet-ae-Corridor1.svg").exists()


def test_sequences_do_not_overlap_and_both_rooms_count_equally():
    assert compute_sequence_medians(np.array([1.0, 9, 2, 5, 6, 7, 99]), 3).tolist() == [2, 6]
    scored = {"a": {"a": np.array([1.0, 1, 1, 5]), "b": np.array([3.0, 4])}}
    assert compute_accuracies(scored, 3.5)["a"]["b"] == (0.75 + 0.5) / 2
    assert 1 < find_best_threshold([scored]) <= 3


def test_telemetry_sweeps_the_window_and_evaluates_the_band(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry, "WINDOWS_S", (0.04, 0.2))
    monkeypatch.setattr(telemetry, "DEFAULT_TRIAL_COUNT", 4)
    for seed in range(5):
        write_table(tmp_path / f"data/train/run{seed}.csv", *simulate_motion(seed))
    times, values = simulate_motion(8)
    write_table(tmp_path / "data/test/free.csv", times, values)
    write_table(tmp_path / "data/test/loaded.csv", times, values + np.array([0, 0, 20, 0]))
    (tmp_path / "data/labels.csv").write_text(
        "recording,start,end,label\nfree,0,12,normal\nloaded,0,12,payload"
    )
    figures, output_directory = reproduce(
        "telemetry", tmp_path / "data", "--default", steps=60, batch=16, loss="mse"
    )
    aurocs = {(entry["fault"], entry["window"]): entry["auroc"] for entry in figures["windows"]}
    assert set(aurocs) == {
        (f, w) for f in ("payload", "injected variation", "injected swap") for w in (2, 10, None)
    }
    assert aurocs["payload", 2] > 0.95
    band = {entry["rule"]: entry for entry in figures["band"]}
    assert band["band"]["normal_outside"] < 0.1 < band["band"]["other_outside"]
    assert band["hull"]["normal_outside"] > band["band"]["normal_outside"]
    assert "effort" in (output_directory / "figure4-band-other.svg").read_text()


@pytest.mark.parametrize(
    ("paper", "message"),
    [("hazards", "train_set"), ("places", "DataSet_"), ("telemetry", "train/ and test/")],
)
def test_wrong_directory_layout_raises_a_clear_error(tmp_path, paper, message):
    with pytest.raises(NeophobeError, match=message):
        reproduce(paper, tmp_path)
