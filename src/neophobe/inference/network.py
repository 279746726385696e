"""Runs an ONNX graph with ONNX Runtime."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from typing import Any

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.support.compute import Cores

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


@dataclass(frozen=True)
class Network:
    """A serialized graph with a cache of inference sessions. It is thread-safe."""

    graph: bytes = field(repr=False)
    _sessions: dict[object, Any] = field(default_factory=dict, init=False, compare=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    def run(self, cores: Cores, use_floats: bool = False, **inputs: Array) -> list[Array]:
        """Return the graph's outputs for the named `inputs`. `use_floats` avoids int8 arithmetic."""
        key = cores.threads, cores.device, use_floats, os.getpid()  # a fork does not copy a session's threads
        with self._lock:
            if key not in self._sessions:
                self._sessions[key] = _create_session(self.graph, cores, use_floats)
        return self._sessions[key].run(None, inputs)


def _create_session(graph: bytes, cores: Cores, use_floats: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores.threads
    options.log_severity_level = 3  # errors only
    # Idle threads would otherwise busy-wait between frames, on cores that the robot needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    device = cores.device or os.environ.get("NEOPHOBE_DEVICE", "cpu")
    if device not in PROVIDERS:
        raise NeophobeError(f"There is no device '{device}'. Choose from {', '.join(PROVIDERS)}.")
    if use_floats or device == "cuda":
        from neophobe.inference.graph_builder import convert_int8_to_float

        graph = convert_int8_to_float(graph)
    if (provider := PROVIDERS[device]) in onnxruntime.get_available_providers():
        try:
            session = onnxruntime.InferenceSession(graph, options, providers=[provider])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise NeophobeError(f"ONNX Runtime cannot load the model's network: {error}") from error
        if provider in session.get_providers():  # otherwise it silently fell back to the CPU
            return session
    raise NeophobeError(
        f"The device '{device}' is unavailable. It needs CUDA, and onnxruntime-gpu instead of onnxruntime."
    )
