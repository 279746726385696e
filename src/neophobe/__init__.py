"""Learns what is normal from a robot's own recordings, and raises an explained alarm at anything else."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime and huggingface_hub read these on import, and would otherwise send telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from neophobe.alarms.events import Event
    from neophobe.auditing import Audit, audit
    from neophobe.engine.batch import Result
    from neophobe.engine.monitor import Monitor, Verdict
    from neophobe.errors import NeophobeError
    from neophobe.evaluation.conformance import check_detector
    from neophobe.model import Model, learn, load
    from neophobe.recordings.reader import ReadOptions

__all__ = [
    "Audit",
    "Event",
    "Model",
    "Monitor",
    "NeophobeError",
    "ReadOptions",
    "Result",
    "Verdict",
    "audit",
    "check_detector",
    "learn",
    "load",
]

_MODULES = {
    "Event": "alarms.events",
    "Model": "model",
    "Monitor": "engine.monitor",
    "NeophobeError": "errors",
    "ReadOptions": "recordings.reader",
    "Result": "engine.batch",
    "Verdict": "engine.monitor",
    "Audit": "auditing",
    "audit": "auditing",
    "check_detector": "evaluation.conformance",
    "learn": "model",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `neophobe --help` starts at once."""
    if name not in _MODULES:
        raise AttributeError(f"module 'neophobe' has no attribute '{name}'")
    return getattr(import_module(f"neophobe.{_MODULES[name]}"), name)
