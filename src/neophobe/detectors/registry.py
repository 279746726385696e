"""Looks up built-in and installed methods by name, and assigns a method to each role."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from neophobe.data import SIGNALS
from neophobe.detectors.protocol import EPISODE_ROLE, Detector, Method, Role
from neophobe.errors import NeophobeError
from neophobe.modalities import get_modalities

ENTRY_POINT_GROUP = "neophobe.detectors"  # an entry point is named after a kind, and refers to its `Method`
DEFAULT = "default"
DEFAULT_SIGNAL_KINDS = ("signals", "signal-groups")
# Model files store these kinds, so they must never be renamed.
BUILT_IN = {
    "hazard": "vision.method:CAMERAS",
    "place": "vision.method:CAMERAS",
    "signals": "signals.method:METHOD",
    "signal-groups": "signals.method:METHOD",
    "episode": "episodes.training:METHOD",
    "range": "range.detector:METHOD",
    "patch-ae": "papers.patch_ae_method:METHOD",
    "resnet-if": "papers.resnet_places:FOREST",
    "resnet-ocsvm": "papers.resnet_places:SVM",
    "resnet-ae": "papers.resnet_places:AUTOENCODER",
    "vae": "papers.vae_method:METHOD",
}


def list_default_kinds(modalities: Collection[str] | None = None) -> list[str]:
    """Return the default detector kinds of `modalities`, which may include SIGNALS, or else of all."""
    kinds = {name: modality.default_detectors for name, modality in get_modalities().items()}
    kinds[SIGNALS] = DEFAULT_SIGNAL_KINDS
    return [kind for name in kinds if modalities is None or name in modalities for kind in kinds[name]]


def is_default_kind(kind: str) -> bool:
    return kind in (*list_default_kinds(), EPISODE_ROLE.name)


def get_method(kind: str, methods: Sequence[Method] = ()) -> Method:
    """Return the method that produces `kind`. `methods` take priority and need no entry point."""
    for method in methods:
        if _has_kind(method, kind):
            return method
    if kind in BUILT_IN:
        return resolve_name(f"neophobe.detectors.{BUILT_IN[kind]}")
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if kind not in installed.names:
        names = [DEFAULT, *(name for name in BUILT_IN if not is_default_kind(name)), *sorted(installed.names)]
        raise NeophobeError(
            f"There is no method '{kind}', which needs another package or a newer neophobe. "
            f"Installed: {', '.join(names)}."
        )
    try:
        method = installed[kind].load()
    except Exception as error:  # another package's code may raise anything
        raise NeophobeError(f"The method {kind} cannot be loaded: {error!r}.") from error
    if not isinstance(method, Method) or not _has_kind(method, kind):
        raise NeophobeError(f"{installed[kind].value} is not a Method with a detector of the kind '{kind}'.")
    return method


def get_detector_class(kind: str, methods: Sequence[Method] = ()) -> type[Detector]:
    return next(detector for detector in get_method(kind, methods).detectors if detector.kind == kind)


def select_methods(
    requested: Sequence[str | Method], modalities: Collection[str], has_places: bool
) -> dict[Method, list[Role]]:
    """Return the roles of each method to train. Default methods fill the roles that `requested` leaves open.

    `modalities` are the names of those in the data, including SIGNALS if it has numeric streams.
    """
    objects = [method for method in requested if isinstance(method, Method)]
    assignments: dict[str, tuple[Method, Role]] = {}
    for kind in list_default_kinds(modalities):
        role = get_detector_class(kind, objects).role
        if has_places or not role.tells_places:
            assignments[role.name] = get_method(kind, objects), role
    requested_roles: set[str] = set()
    for request in dict.fromkeys(request for request in requested if request != DEFAULT):
        method = request if isinstance(request, Method) else get_method(request)
        for detector in (detector for detector in method.detectors if request in (method, detector.kind)):
            role = detector.role
            prefix = f"The method {detector.kind} is a {role.name} detector"
            if role.consumes not in modalities:
                streams = f"a {role.consumes} stream" if role.consumes_frames else "numeric streams"
                raise NeophobeError(f"{prefix}. It needs {streams}.")
            if role.tells_places and not has_places:
                raise NeophobeError(f"{prefix}. It needs --place.")
            if role.name in requested_roles:
                raise NeophobeError(f"{prefix}, and so is another --method. Choose one of them.")
            requested_roles.add(role.name)
            assignments[role.name] = method, role
    if has_places and not any(role.tells_places for _, role in assignments.values()):
        raise NeophobeError("--place needs a camera, and these recordings have no camera to learn from.")
    roles_by_method: dict[Method, list[Role]] = {}
    for method, role in assignments.values():
        roles_by_method.setdefault(method, []).append(role)
    return roles_by_method


def resolve_settings(methods: Sequence[Method], overrides: Mapping[str, object]) -> dict[Method, Any]:
    """Return each method's settings, with every override applied to the methods that have its key."""
    settings: dict[Method, Any] = dict.fromkeys(methods)
    known_keys: list[str] = []
    for method in methods:
        if method.settings is not None:
            defaults = {field.name: field.default for field in fields(method.settings)}
            known_keys += defaults
            values = {k: _convert_setting(k, v, defaults[k]) for k, v in overrides.items() if k in defaults}
            settings[method] = method.settings(**values)
    if unknown_keys := [key for key in overrides if key not in known_keys]:
        raise NeophobeError(
            f"There is no setting '{unknown_keys[0]}' here. Settings: {', '.join(known_keys) or 'none'}."
        )
    return settings


def _has_kind(method: Method, kind: str) -> bool:
    return any(detector.kind == kind for detector in method.detectors)


def _convert_setting(key: str, value: object, default: Any) -> Any:
    """Return `value` converted to the type of `default`."""
    try:
        return type(default)(str(value))
    except ValueError:
        raise NeophobeError(f"The setting {key} takes a value like {default}, not '{value}'.") from None
