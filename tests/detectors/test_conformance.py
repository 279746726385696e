"""Runs the conformance check on every built-in detector."""

import csv
import io
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from PIL import Image
from synthetic import (
    CHANNELS,
    TINY_PATCH_AE,
    render_scene,
    simulate_motion,
    write_images,
    write_narrow_resnet,
    write_table,
)

import neophobe
from neophobe.detectors.registry import BUILT_IN, list_default_kinds
from neophobe.evaluation.conformance import create_trial_data, score_in_blocks
from neophobe.support.compute import Cores

DEFAULT_KINDS = list_default_kinds()
TINY_VAE = {"steps": 250, "batch": 32}
CASES = {
    **{kind: (kind, {}) for kind in DEFAULT_KINDS},
    "signal-groups": ("signal-groups", {"group": 1}),
    "patch-ae": ("patch-ae", TINY_PATCH_AE),
    "patch-ae-quantile": ("patch-ae", {**TINY_PATCH_AE, "scale": 4, "patches": 9, "aggregate": "quantile"}),
    "resnet-if": ("resnet-if", {}),
    "resnet-ocsvm": ("resnet-ocsvm", {}),
    "resnet-ae": ("resnet-ae", {"epochs": 100}),
    "vae": ("vae", TINY_VAE),
    "vae-band": ("vae", {**TINY_VAE, "loss": "mse", "window": 8, "rule": "band"}),
}
PAPERS = [pytest.param(name, marks=pytest.mark.extended) for name in CASES if name not in DEFAULT_KINDS]
WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "timm", "scipy"]))
from neophobe.cli import main
main()
"""


@pytest.fixture(scope="module")
def get_conforming_model(tmp_path_factory):
    """A function from a name in CASES to a model that has passed `check_detector`."""

    @cache
    def get_model(name):
        kind, settings = CASES[name]
        if kind.startswith("resnet"):
            settings = {
                **settings,
                "weights": write_narrow_resnet(tmp_path_factory.mktemp("resnet") / "weights"),
            }
        return neophobe.check_detector(kind, settings)

    return get_model


def test_every_built_in_kind_has_a_case():
    assert {kind for kind, _ in CASES.values()} == set(BUILT_IN) - {
        "episode"
    }  # see episodes/test_detector.py


@pytest.mark.parametrize("name", [*DEFAULT_KINDS, *PAPERS])
def test_detector_conforms_and_explains_with_channels_or_images(get_conforming_model, name):
    model = get_conforming_model(name)
    (calibrated,) = [
        calibrated for calibrated in model.detectors if calibrated.detector.kind == CASES[name][0]
    ]
    detector, (times, inputs, _) = calibrated.detector, create_trial_data(calibrated.detector)
    splits = [len(times) // 2, len(times) - 1]
    normal, scores, _ = score_in_blocks(
        detector, model.compute_threshold(calibrated), times, inputs, splits, Cores()
    )
    row = len(scores.times) - 1
    explanation = scores.explain(row)
    if detector.name == "signals":
        bands = scores.bands()
        blamed = [channel["name"] for channel in explanation.facts["channels"]]
        assert scores.details[row] == blamed[0] and "effort" in blamed
        assert bands.observed.shape == bands.low.shape == (row + 1, len(CHANNELS))
        assert (bands.low <= bands.high).all()
        return
    assert {Image.open(io.BytesIO(jpeg)).format for jpeg in explanation.pictures.values()} == {"JPEG"}
    assert "frame" in explanation.pictures and len(scores.frames) == row + 1
    if detector.name == "range":
        assert explanation.facts["distance"] == pytest.approx(0.8, abs=0.05)
    elif detector.name == "hazard":
        assert explanation.heat.ndim == 2 and np.isfinite(explanation.heat).all()
    else:
        assert list(detector.known_places) == ["room0", "room1"]
        assert set(normal.details) == {"room0"}


@pytest.mark.parametrize("name", PAPERS)
def test_paper_model_scores_without_the_optional_dependencies(get_conforming_model, name, tmp_path):
    model = get_conforming_model(name)
    model.save(tmp_path / "model")
    if model.schema.frame_streams:
        recording = write_images(tmp_path / "room", [render_scene(0, step) for step in range(15)])
    else:
        recording = write_table(tmp_path / "run.csv", *simulate_motion(0))
    arguments = ["check", tmp_path / "model", recording, "-o", tmp_path / "out"]
    process = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXTRA, *arguments], capture_output=True, text=True
    )
    assert process.returncode in (0, 1), process.stderr
    with (tmp_path / "out" / recording.stem / "scores.csv").open() as file:
        written = [float(row["score"]) for row in csv.DictReader(file)]
    assert written == pytest.approx(model.check(recording).scores["score"].to_list(), abs=0.001)
