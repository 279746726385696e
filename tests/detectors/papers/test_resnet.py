import re

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.ensemble import IsolationForest
from sklearn.metrics.pairwise import paired_cosine_distances
from sklearn.svm import OneClassSVM
from synthetic import TINY_PATCH_AE, render_scene, write_images, write_narrow_resnet

import neophobe
from neophobe.detectors.papers.place_models import fit_forest, fit_svm
from neophobe.detectors.papers.resnet50 import FeatureExtractor, build_resnet_graph, load_resnet_graph
from neophobe.detectors.papers.resnet_places import AutoencoderSettings, SvmSettings
from neophobe.inference.network import Network
from neophobe.inference.weights import download_weights
from neophobe.support.compute import Cores

pytestmark = pytest.mark.extended

TRAIN, TEST = np.split(np.random.default_rng(0).random((340, 30), np.float32), [300])


def to_transformers_name(name):
    name = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{match[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def test_features_match_the_reference_implementation():
    transformers = pytest.importorskip("transformers")
    try:
        weights = load_file(download_weights(SvmSettings().weights, ""))
    except neophobe.NeophobeError:
        pytest.skip("ResNet-50's weights cannot be downloaded")
    reference = transformers.ResNetModel(transformers.ResNetConfig()).eval()
    reference.load_state_dict(
        {
            to_transformers_name(name): torch.from_numpy(array)
            for name, array in weights.items()
            if not name.startswith("fc.")
        }
    )
    rgb = render_scene(2, 0, 224)
    pixels = torch.tensor((rgb / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    with torch.no_grad():
        expected = reference(pixels.permute(2, 0, 1)[None]).pooler_output.flatten().numpy()
    assert expected.shape == (2048,)
    actual = FeatureExtractor(Network(build_resnet_graph(weights))).extract_from_image(rgb, Cores())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("sample_count", [2, 25, 300])
def test_forest_scores_match_scikit_learn(sample_count):
    expected = -IsolationForest(n_estimators=20, random_state=3).fit(TRAIN[:sample_count]).score_samples(TEST)
    assert fit_forest(TRAIN[:sample_count], 20, 3)(TEST) == pytest.approx(expected)


def test_svm_decisions_match_scikit_learn():
    expected, svm = OneClassSVM().fit(TRAIN).decision_function(TEST), fit_svm(TRAIN, 0.5)
    assert svm.compute_density(TEST) - svm.offset == pytest.approx(expected, abs=1e-3)
    assert np.argsort(svm(TEST)).tolist() == np.argsort(-expected).tolist()
    assert ((svm(TEST) > 1) == (expected < 0)).all()


def test_autoencoder_has_200_sigmoid_units_and_scores_by_cosine_distance():
    settings = AutoencoderSettings()
    place_model = settings.fit_place(5 + 3 * TRAIN[:20], Cores())
    model = place_model.model
    assert (settings.epochs, model.encoder.shape) == (1000, (200, 30))
    scaled = (TEST - TRAIN[:20].min()) / np.ptp(TRAIN[:20])  # one minimum and maximum for all features
    hidden = 1 / (1 + np.exp(-(scaled @ model.encoder.T + model.encoder_bias)))
    output = 1 / (1 + np.exp(-(hidden @ model.decoder.T + model.decoder_bias)))
    assert place_model(5 + 3 * TEST) == pytest.approx(paired_cosine_distances(scaled, output), abs=1e-5)
    assert place_model(5 + 3 * TRAIN[:20]).max() < place_model(5 + 3 * TEST).min()


def test_alarms_follow_the_running_median(tmp_path):
    hall = write_images(tmp_path / "hall", [render_scene(0, step) for step in range(20)])
    weights = write_narrow_resnet(tmp_path / "weights")
    settings = {**TINY_PATCH_AE, "samples": 16, "weights": weights, "sequence": 5, "threshold": 1.02}
    model = neophobe.learn(
        places={"hall": hall}, threads=1, method=["patch-ae", "resnet-ocsvm"], settings=settings
    )
    rooms = [0, 0, 0, 0, 3, 3, 0, 0, 0, 3, 3, 3, 3, 0, 0, 0]
    route = write_images(
        tmp_path / "route", [render_scene(room, 30 + step) for step, room in enumerate(rooms)]
    )
    rows = model.check(route).scores.filter(detector="place")
    assert model.compute_threshold(model.detectors[1]) == 1.02
    assert (rows["score"] >= 1).to_list() == [room == 3 for room in rooms]
    assert rows["alarm"].to_list() == [0] * 11 + [1] * 4 + [0]


def test_masked_pixels_do_not_affect_the_features(tmp_path):
    mask, occluded = np.zeros((224, 224), bool), render_scene(0, 0, 224)
    mask[100:], occluded[100:] = True, 0
    extractor = FeatureExtractor(
        Network(load_resnet_graph(str(write_narrow_resnet(tmp_path / "weights")))), mask
    )
    features, same_room, other_room = (
        extractor.extract_from_image(rgb, Cores())
        for rgb in (occluded, render_scene(0, 0, 224), render_scene(1, 0, 224))
    )
    assert (features == same_room).all() and (features != other_room).any()


def test_invalid_weights_file_is_rejected(tmp_path):
    (tmp_path / "weights").write_text("not a safetensors file")
    with pytest.raises(neophobe.NeophobeError, match="holds no ResNet-50"):
        load_resnet_graph(str(tmp_path / "weights"))
