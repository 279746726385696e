from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_absolute_percentage_error, mean_squared_error
from synthetic import simulate_motion, write_table
from torch.distributions import Normal, kl_divergence

import neophobe
from neophobe.data import Block
from neophobe.detectors.papers.vae import extract_windows
from neophobe.support.compute import Cores

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vae")
    return [write_table(directory / f"run{seed}.csv", *simulate_motion(seed)) for seed in range(5)]


@pytest.fixture(scope="module")
def detector(runs):
    settings = {"steps": 200, "batch": 32, "seconds": 0.06}
    return neophobe.learn(runs, threads=1, method="vae", settings=settings).detectors[0].detector


def score_rows(detector, times, values):
    return detector.start(1.0, Cores())(Block(times[-1], (), times, values, True))


def apply_layers(layers, values):
    for index, (matrix, bias) in enumerate(layers):
        activations = torch.nn.functional.leaky_relu(values) if index else values
        values = activations @ torch.tensor(matrix) + torch.tensor(bias)
    return values


def test_layers_match_the_paper(detector):
    assert detector.window == 3
    assert [len(bias) for _, bias in detector.vae.encoder] == [512, 256, 128, 64, 32, 2 * 6]
    assert [len(matrix) for matrix, _ in detector.vae.decoder] == [6, 32, 64, 128, 256, 512]


def test_score_is_mape_plus_kl_divergence_of_the_latest_unscaled_window(detector):
    times, values = simulate_motion(7, seconds=1)
    window = torch.tensor(values[18:21]).float().flatten()
    mean, log_variance = apply_layers(detector.vae.encoder, window).chunk(2)
    divergence = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum().item()
    reconstruction = apply_layers(detector.vae.decoder, mean)
    assert score_rows(detector, times, values).values[20] == pytest.approx(
        100 * mean_absolute_percentage_error(window, reconstruction) + divergence, rel=1e-3
    )
    mse_detector = replace(detector, vae=replace(detector.vae, min_denominator=None))
    assert score_rows(mse_detector, times, values).values[20] == pytest.approx(
        100 * mean_squared_error(window, reconstruction) + divergence, rel=1e-3
    )


def test_worst_case_band_contains_all_training_data_and_the_hull_does_not(detector):
    is_outside = {}
    for rule in ("band", "hull"):
        scores = score_rows(replace(detector, rule=rule), *simulate_motion(0))
        bands = scores.bands()
        is_outside[rule] = ((bands.observed < bands.low) | (bands.observed > bands.high)).any(axis=1)
        assert (is_outside[rule] == (scores.values > 1)).mean() > 0.99
    assert not is_outside["band"].any() and is_outside["hull"].any()


def test_window_is_padded_at_the_start_of_its_segment():
    windows = extract_windows(np.arange(10)[:, None], np.array([1, 6, 9]), np.array([0, 5, 5]), 3)
    assert windows[..., 0].tolist() == [[0, 0, 1], [5, 5, 6], [7, 8, 9]]


def test_training_is_deterministic_and_restores_the_pytorch_rng_state(runs):
    state = torch.get_rng_state()
    first, second = (neophobe.learn(runs, threads=1, method="vae", settings={"steps": 3}) for _ in range(2))
    assert first.compute_threshold(first.detectors[0]) == second.compute_threshold(second.detectors[0])
    assert (torch.get_rng_state() == state).all()


def test_oversized_window_is_rejected(runs):
    with pytest.raises(neophobe.NeophobeError, match="over 131,072 values"):
        neophobe.learn(runs, threads=1, method="vae", settings={"seconds": 3000})
