import math

import pytest

from neophobe.errors import NeophobeError
from neophobe.evaluation.ground_truth import read_ground_truth


def create_files(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    return list(paths)


def read_csv_labels(directory, rows, names=("a.csv",), places=()):
    (directory / "labels.csv").write_text("\n".join(["recording,start,end,label", *rows]))
    warnings = []
    truth = read_ground_truth(
        directory / "labels.csv", create_files(*(directory / name for name in names)), places, warnings.append
    )
    return {
        path.name: sorted((r.start, r.end, r.label) for r in labels) for path, labels in truth.items()
    }, warnings


def test_faults_are_subtracted_from_normal_intervals_and_deduplicated(tmp_path):
    truth, warnings = read_csv_labels(
        tmp_path, ["a,0,6,normal", "a,5,10,normal", "a,3,4,jam", "a,3,4,jam"], ["a.csv", "b.csv"]
    )
    assert truth == {"a.csv": [(0, 3, "normal"), (3, 4, "jam"), (4, 10, "normal")]}
    assert warnings == ["Skipped recordings that have no labels: b."]


def test_unlabeled_time_is_normal_if_only_faults_are_labeled(tmp_path):
    truth, (warning,) = read_csv_labels(tmp_path, ["a,3,4,jam"], ["a.csv", "b.csv"])
    assert truth == {
        "a.csv": [(0, 3, "normal"), (3, 4, "jam"), (4, math.inf, "normal")],
        "b.csv": [(0, math.inf, "normal")],
    }
    assert "all of b" in warning


def test_known_place_label_is_normal(tmp_path):
    truth, _ = read_csv_labels(tmp_path, ["a,0,2,hall", "a,2,4,yard"], places=["hall"])
    assert truth == {"a.csv": [(0, 2, "normal"), (2, 4, "yard")]}


@pytest.mark.parametrize(
    ("names", "message"), [(["b.csv"], "none of these"), (["x/a.csv", "y/a.csv"], "Two recordings")]
)
def test_unmatched_or_ambiguous_labels_are_rejected(tmp_path, names, message):
    with pytest.raises(NeophobeError, match=message):
        read_csv_labels(tmp_path, ["a,0,1,jam"], names)


def test_class_directories_label_whole_recordings(tmp_path):
    good, _, jam = create_files(
        tmp_path / "set/Good/a.csv", tmp_path / "set/cable/1.png", tmp_path / "set/jam/a.csv"
    )
    truth = read_ground_truth(tmp_path / "set", [], (), print)
    assert {path: rows[0].label for path, rows in truth.items()} == {
        good: "normal",
        tmp_path / "set/cable": "cable",
        jam: "jam",
    }
    assert list(read_ground_truth(tmp_path / "set", [good.parent, jam], (), print)) == [good, jam]
    with pytest.raises(NeophobeError, match="none of the class directories"):
        read_ground_truth(tmp_path / "set", create_files(tmp_path / "other.csv"), (), print)
