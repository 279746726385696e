from dataclasses import dataclass, replace

import numpy as np
import pytest
from synthetic import simulate_motion, write_table

import neophobe
from neophobe.detectors.protocol import (
    SIGNALS,
    Detector,
    Explanation,
    Learned,
    Method,
    Policy,
    Role,
    Scores,
    Trace,
)
from neophobe.detectors.registry import select_methods


@dataclass(frozen=True)
class EffortLimitDetector(Detector):
    """A detector with a new role, whose score is the absolute effort."""

    kind, role = "limit", Role("overload", "signals")

    stream: str
    policy: Policy
    is_centered: bool = False  # subtracts the block's mean, which breaks the protocol

    def start(self, threshold, cores):
        def score(block):
            effort = np.nan_to_num(block.values[:, 2])
            values = np.abs(effort - self.is_centered * effort.mean()) / threshold
            return Scores(block.times, values, [""] * len(values), lambda row: Explanation("overloaded"))

        return score


def create_method(**fields):
    detector = replace(EffortLimitDetector(SIGNALS, Policy(0.1, 0.1)), **fields)
    return Method(
        (EffortLimitDetector,),
        lambda training: [Learned(detector, [Trace("run", np.zeros(1), np.ones(1))], 15.0)],
    )


def test_method_object_with_a_new_role_joins_the_defaults_and_is_saved(tmp_path):
    good = [write_table(tmp_path / f"run{seed}.csv", *simulate_motion(seed)) for seed in range(3)]
    neophobe.learn(good, method=create_method()).save(tmp_path / "model")
    times, values = simulate_motion(9)
    values[200:300, 2] += 15
    result = neophobe.load(tmp_path / "model", [create_method()]).check(
        write_table(tmp_path / "bad.csv", times, values)
    )
    assert {event.detector for event in result.events} == {"signals", "overload"}
    with pytest.raises(neophobe.NeophobeError, match="'limit', which needs another package"):
        neophobe.load(tmp_path / "model")


def test_conformance_check_names_the_broken_rules():
    neophobe.check_detector(create_method())
    with pytest.raises(neophobe.NeophobeError, match=r"blocks and cores.*no score uses the future"):
        neophobe.check_detector(create_method(is_centered=True))


@pytest.mark.parametrize(
    ("requested", "modalities", "has_places", "message"),
    [
        (["patch-ae"], [SIGNALS], False, "needs a camera stream"),
        (["vae"], ["camera"], False, "needs numeric streams"),
        (["resnet-if"], ["camera"], False, "needs --place"),
        (["resnet-if", "resnet-ae"], ["camera"], True, "another --method"),
        ([], [SIGNALS], True, "no camera"),
    ],
)
def test_method_that_does_not_fit_the_data_is_rejected(requested, modalities, has_places, message):
    with pytest.raises(neophobe.NeophobeError, match=message):
        select_methods(requested, modalities, has_places)
