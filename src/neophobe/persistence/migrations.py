"""Migrates the state of an older model file, one format at a time.

The values are the constants of the older release, and the keys are its field names. They never change.
"""

from __future__ import annotations

from itertools import accumulate
from math import inf
from typing import Any

import numpy as np

from neophobe.detectors.signals.legacy import migrate_detector
from neophobe.persistence.serialization import State

_SAMPLING = {
    "cell": 0.004,
    "phase": 0.0617,
    "codes": [],
    "drift": None,
    "periods": None,
    "wait": 0.0,
    "momentum": None,
}
_POOLING = {"weights": [0.25, 0.38, 0.15, 0.22], "alone": [0.0] * 4}
_VIEWS = [
    {"residual": number, "span": span, "limit": limit, "latest": latest, "lasting": 1.5, "size_floor": 0.0}
    for number, (span, limit, latest) in enumerate([(6, inf, 0), (32, 25, 3), (1, inf, 0), (64, 25, 0)])
]


def _migrate_format_1(model: State) -> State:
    tail = {"least_step": 0.02, "least_strict_step": 0.0, "steps_per_decade": 0.5, "hours_to_count": 1.0}
    tail |= {"recurring": 0.0, "odd_moments": inf, "spike_share": 0.5, "spike_margin": 1.2}
    model["layout"] = {"cameras": model["cameras"], "signals": model["signals"], "ranges": []}
    model["layout"] |= {"namespaced": [], "unlearned": [name for name, _ in model["origin"]["left_out"]]}
    model["origin"]["fingerprints"] = []
    model["lessons"] = [lesson | {"source": None, "box": None, "at": None} for lesson in model["lessons"]]
    _fill_health_limits(model["limits"])
    for part in model["parts"]:
        kind = part["kind"]
        fill = {
            "hazard": _fill_hazard_detector,
            "place": _fill_place_detector,
            "signals": _fill_signals_detector,
        }.get(kind, _fill_paper_detector)
        part["detector"]["kind"] = kind
        fill(part["detector"])
        part["calibration"] |= tail | dict.fromkeys(
            ["outlier_events", "spikes"], 0 * part["calibration"]["events"]
        )
    return model


def _fill_health_limits(state: State) -> None:
    """Disable the rate, break and watched-stream checks, and derive each maximum gap from the timeout."""
    seconds, may_park = state["seconds"], state["may_park"]
    never = np.full(seconds.shape[1], inf)
    state["seconds"], state["may_park"] = np.vstack([seconds, never]), np.vstack([may_park, never < 0])
    state["longest_gap"] = np.stack([np.where(may_park[0], inf, seconds[0] - 0.5), never])
    state |= {"least_rate": np.zeros(len(never)), "watched": [], "usual_silence": 0.0, "longest_break": 0.0}
    state["timing"] = {"slot": 0.25, "settle": 1.0, "blind": 2.0, "half_life": 0.0}


def _make_policy(
    rise: float, fall: float, release: float = 0.9, window: float = 0.0, margin: float = 0.5
) -> State:
    return {"rise": rise, "fall": fall, "release": release, "window": window, "margin": margin, "gross": inf}


def _fill_encoder(encoder: State, gallery_owners: list[State]) -> None:
    encoder |= {name: {"graph": encoder[name]} for name in ("network", "multiplier")} | {"grey": 127}
    for gallery in (owner["gallery"] for owner in gallery_owners):
        gallery |= {"ends": list(accumulate(gallery["sizes"])), "descriptors": gallery["gists"]}


def _fill_hazard_detector(state: State) -> None:
    _fill_encoder(state["encoder"], [state, *state["lessons"]])
    state["learned"] = {"banks": state["banks"], "gaussian": state["spread"], "gaussian_block": 1}
    blurs = {"fine": 0.56, "broad": 0.8, "surround": 2.0, "surround_share": 0.8}
    weights = {"gaussian_weight": 0.15, "gaussian_cap": 2.0, "spot_weight": 0.35, "hottest": 2}
    state["usual"]["parameters"] = blurs | weights
    state["clarity"] = {"falls": [4.0, 1.8, 1.43], "side": 112, "patience": 0.0}
    state |= {"policy": _make_policy(0.15, 0.4, 0.95, margin=0.1), "closer": 1.3, "near": 0.05, "head": None}
    for lesson in state["lessons"]:
        lesson |= {"strictness": 1.0, "reach": 2.0}  # no cosine distance is larger


def _fill_place_detector(state: State) -> None:
    _fill_encoder(state["encoder"], state["atlases"])
    state["policy"] = _make_policy(0.3, 0.5, 0.97, state["window"])
    state["matching"] = {"shortlist": 32, "best_views": 4, "tilt": 0.15, "least_similarity": 0.01}
    state["matching"] |= {"sides": [state["encoder"]["grid"], 8], "margin": 1.0, "impostor_range": [0.0, 0.0]}
    state["matching"] |= {"mean_view_share": 0.0, "mean_cell_share": 0.0, "temperature": 0.0}
    state["matching"] |= {"background_views": 0, "background_share": 0.0, "full_variety": 1.0}
    state["impostor_levels"] = [0.0] * len(state["atlases"])


def _fill_signals_detector(state: State) -> None:
    state |= {"policy": _make_policy(0.1, 0.3, margin=0.25), "stream": "signals", "presence": 0.0}
    state["timing"] |= {
        "sampling": _SAMPLING,
        "mean_span": 4.0,
        "stall": 0.42,
        "sudden": 2.1,
        "sloped": False,
    }
    state["columns"] |= {"farthest": 1e3, "sharpness": 1.5}
    state["columns"]["steps"] = np.zeros(len(state["channels"]))
    state["normal"]["resolution"] = np.zeros(len(state["columns"]["scale"]))
    state["normal"] |= {"views": _VIEWS, "windows": None, "pooling": _POOLING, "inflation_quantile": 0.99}
    state["normal"]["neighbours"] |= {"near": 0.01, "far": 12.0}
    state["normal"]["sizes"] = np.zeros_like(state["normal"]["whitening"]["tails"])
    for lesson in state["lessons"]:
        harmless = {"pooling": _POOLING, "calm": 0.7, "gain": 1.5}
        lesson |= {"unlike": 0.4, "alike": 0.6} if "name" in lesson else harmless


def _fill_paper_detector(state: State) -> None:
    if state["kind"] == "vae":
        state |= {"policy": _make_policy(0.05, 0.3), "sampling": _SAMPLING, "stream": "signals"}
    elif state["kind"] == "patch-ae":
        state |= {"policy": _make_policy(0.15, 0.3), "network": {"graph": state["network"]}}
    else:
        state["policy"] = _make_policy(0.0, 0.0, 1.0, state["window"])
        state["features"] = {"network": {"graph": state["network"]}, "mask": state["mask"]}


# The fields that format 3 renamed. A key lists the paths of one kind of record, in format 2's names.
# A path skips list indices, and starts at "model" or at a detector's kind.
_FORMAT_3_NAMES: dict[tuple[str, ...], dict[str, str]] = {
    ("model",): {
        "layout": "schema",
        "parts": "detectors",
        "limits": "health_limits",
        "false_alarms": "false_alarms_per_hour",
    },
    ("model.layout",): {
        "cameras": "frame_streams",
        "ranges": "pixel_ranges",
        "namespaced": "namespaced_streams",
        "unlearned": "unlearned_streams",
    },
    ("model.parts.calibration",): {
        "events": "event_counts",
        "outlier_events": "outlier_event_counts",
        "recurring": "recurring_level",
        "spikes": "spike_counts",
        "fixed": "fixed_threshold",
        "least_step": "min_step_fraction",
        "least_strict_step": "min_strict_step_fraction",
        "hours_to_count": "min_hours_for_bound",
        "odd_moments": "max_validation_events",
        "spike_share": "spike_budget_fraction",
    },
    ("model.limits",): {
        "seconds": "timeouts_s",
        "may_park": "motion_gated",
        "least_rate": "min_rates",
        "longest_gap": "max_gaps_s",
        "stillness": "motion_thresholds",
        "watched": "watched_streams",
        "usual_silence": "baseline_silence_s",
        "longest_break": "max_break_s",
    },
    ("model.limits.timing",): {
        "slot": "slot_s",
        "settle": "stationary_after_s",
        "blind": "motion_timeout_s",
        "half_life": "decode_half_life_s",
    },
    ("hazard",): {
        "learned": "nominal_model",
        "usual": "normalizer",
        "clear": "quality_baseline",
        "clarity": "quality_check",
        "closer": "hazard_distance_ratio",
        "near": "distance_offset",
    },
    ("hazard.encoder", "place.encoder"): {
        "multiplier": "product_network",
        "grid": "grid_size",
        "reference": "reference_tokens",
        "grey": "mask_fill_value",
    },
    ("hazard.learned.gaussian",): {"matrix": "whitening_matrix", "centre": "whitened_mean"},
    ("hazard.usual",): {"terms": "median_distances", "broad": "broad_scale", "spots": "contrast_scales"},
    ("hazard.usual.parameters",): {
        "fine": "fine_sigma",
        "broad": "broad_sigma",
        "surround": "surround_sigma",
        "surround_share": "surround_weight",
        "spot_weight": "contrast_weight",
        "hottest": "top_patch_count",
    },
    ("hazard.gallery", "hazard.lessons.gallery", "place.atlases.gallery"): {"ends": "jpeg_end_offsets"},
    ("hazard.lessons",): {
        "hazard": "hazard_name",
        "clear": "quality_baseline",
        "strictness": "distance_multiplier",
        "reach": "max_nominal_distance",
    },
    (
        "hazard.policy",
        "place.policy",
        "signals.policy",
        "signal-groups.groups.detector.policy",
        "signal-groups.policy",
        "patch-ae.policy",
        "resnet-if.policy",
        "resnet-ocsvm.policy",
        "resnet-ae.policy",
        "vae.policy",
    ): {"release": "release_level", "window": "median_window_s", "gross": "spike_level"},
    ("hazard.clarity",): {"falls": "drop_factors", "side": "image_side", "patience": "grace_period_s"},
    ("place.matching",): {
        "shortlist": "shortlist_size",
        "sides": "grid_sizes",
        "mean_view_share": "mean_view_weight",
        "mean_cell_share": "mean_cell_weight",
        "tilt": "vertical_sigma",
        "best_views": "top_view_count",
        "least_similarity": "min_similarity",
        "background_views": "background_view_count",
        "background_share": "background_weight",
        "full_variety": "saturation_variance",
    },
    ("patch-ae",): {"patcher": "extractor"},
    ("resnet-if", "resnet-ocsvm", "resnet-ae"): {"features": "extractor"},
    ("resnet-if.models", "resnet-ocsvm.models", "resnet-ae.models"): {
        "low": "feature_min",
        "span": "feature_range",
    },
    ("resnet-if.models.model", "resnet-ocsvm.models.model", "resnet-ae.models.model"): {
        "feature": "split_features",
        "split": "split_thresholds",
        "path": "path_lengths",
        "vectors": "support_vectors",
    },
    ("vae",): {"centre": "offset", "worst": "residual_bounds"},
    ("vae.vae",): {"floor": "min_denominator", "kl": "kl_weight"},
}
_FORMAT_3_NAMES_BY_PATH = {path: names for paths, names in _FORMAT_3_NAMES.items() for path in paths}


def _rename_fields(value: Any, path: str) -> Any:
    """Return a copy of the state `value`, which lies at `path`, with the field names of format 3."""
    if isinstance(value, list):
        return [_rename_fields(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    path = value["kind"] if path == "model.parts.detector" else path
    names = _FORMAT_3_NAMES_BY_PATH.get(path, {})
    # Renamed fields come last, so that they replace any obsolete field of format 1 that has the new name.
    keys = sorted(value, key=lambda key: key in names)
    return {names.get(key, key): _rename_fields(value[key], f"{path}.{key}") for key in keys}


def _infer_options(model: State) -> State:
    """Reconstruct the stream selection and the methods. Format 2 has no trace of the other options."""
    reasons, schema = dict(model["origin"]["left_out"]), model["layout"]
    learned = [
        *dict(schema["cameras"]),
        *(name for names in dict(schema["signals"]).values() for name in names),
    ]
    kinds = dict.fromkeys(part["detector"]["kind"] for part in model["parts"])
    return {
        "streams": learned if "not named by --stream" in reasons.values() else [],
        "ignore": [name for name, reason in reasons.items() if reason == "named by --ignore"],
        "methods": [kind for kind in kinds if kind not in ("hazard", "place", "signals", "signal-groups")],
        "episodes": None,
        **{name: [] for name in ("remap", "reading", "masks", "settings")},
    }


def _migrate_format_2(model: State) -> State:
    model["layout"]["cameras"] = [[name, "camera"] for name in model["layout"]["cameras"]]
    model |= {"removed_lessons": [], "options": _infer_options(model)}
    model["layout"]["source_keys"] = []
    model = _rename_fields(model, "model")
    for detector in (calibrated["detector"] for calibrated in model["detectors"]):
        if detector["kind"] == "signals":
            migrate_detector(detector)
        elif detector["kind"] == "signal-groups":
            for group in detector["groups"]:
                migrate_detector(group["detector"])
    return model


MIGRATIONS = (_migrate_format_1, _migrate_format_2)
