"""Resolves a source's stream and channel names to a model's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from neophobe.data import SIGNALS, Array, Batch, Block, Samples
from neophobe.errors import NeophobeError
from neophobe.imaging.bit_depth import apply_pixel_range
from neophobe.recordings.reader import Stream
from neophobe.streams.schema import (
    TABLE_STREAM,
    StreamSchema,
    deduplicate_transports,
    normalize_name,
    remap_name,
    select_transport,
    strip_transport,
)
from neophobe.support.formatting import format_list

MAX_NAMESPACE_DEPTH = 2  # as in /site/amr01


@dataclass(frozen=True)
class _Binding:
    """The result of `NameResolver.bind`, and the choices that later calls must keep."""

    frame_streams: Mapping[str, str]
    signal_streams: Sequence[str] = ()
    namespace_remap: Mapping[str, str] = field(default_factory=dict)
    is_namespace_fixed: bool = False
    previous_sources: Mapping[str, str] = field(default_factory=dict)  # model's frame stream -> source's
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class NameResolver:
    """Maps a source's names to those of `schema`. It is immutable apart from caches.

    `remap` applies first, and names are compared case-insensitively. A table's column may omit the topic:
    "elbow/effort" matches "/joint_states/elbow/effort" if it matches no other channel. Until `bind` is
    called, frames must carry the model's stream names.
    """

    def __init__(
        self, schema: StreamSchema, remap: Mapping[str, str] | None = None, binding: _Binding | None = None
    ) -> None:
        self.schema, self._user_remap = schema, remap or {}
        self._binding = binding = binding or _Binding({name: name for name in schema.frame_streams})
        self.remap = {**binding.namespace_remap, **self._user_remap}
        self.frame_streams = binding.frame_streams  # source name -> model name
        self.signal_streams = binding.signal_streams  # source streams that can contain learned channels
        self.warnings = binding.warnings  # ambiguities that only `--remap` resolves
        self._normalized_remap = {normalize_name(old): new for old, new in self.remap.items()}
        self._column_maps: dict[tuple[str, tuple[str, ...]], tuple[Array, Array]] = {}
        self._suffix_matches: dict[int, str] = {}  # model column -> the source channel that it was given

    def bind(
        self, streams: Collection[Stream], substitutes: Container[str] | None = None, strict: bool = True
    ) -> NameResolver:
        """Return a resolver for a source that currently offers `streams`.

        It infers the robot's namespace and selects among image transports. If the model has one stream of a
        modality and no name matches, the source's only such stream is used, provided that it is in
        `substitutes` (by default, any). Binding the result again keeps these choices, so no other robot or
        camera replaces one that fails. An ambiguous namespace raises NeophobeError if `strict`, and is
        otherwise added to `warnings`.
        """
        binding, names = replace(self._binding, notices=(), warnings=()), [stream.name for stream in streams]
        if not binding.is_namespace_fixed:
            try:
                remap = infer_namespace_remap(self.schema, names, self._user_remap)
                binding = replace(binding, namespace_remap=remap)
            except NeophobeError as error:
                if strict:
                    raise
                binding = replace(binding, warnings=(str(error),))
        resolver = NameResolver(self.schema, self._user_remap, binding)
        expected = self.schema.namespaced_streams or self.schema.streams
        match_count = len(resolver.match_names(expected, names))
        # An inferred namespace with few of the topics may be wrong, and stays provisional.
        is_found = match_count > (len(expected) / 2 if binding.namespace_remap else 0)
        binding = replace(
            resolver._bind_frame_streams(streams, substitutes),
            signal_streams=resolver._select_signal_streams([s.name for s in streams if s.kind == SIGNALS]),
            is_namespace_fixed=binding.is_namespace_fixed or (is_found and not binding.warnings),
        )
        return NameResolver(self.schema, self._user_remap, binding)

    @property
    def namespace_notice(self) -> str | None:
        """A sentence that describes the inferred namespace, if there is one."""
        for old, new in self._binding.namespace_remap.items():
            if new == "/":
                return f"Removed the namespace {old} to match the model's topics."
            if new.endswith(suffix := f"/{normalize_name(old)}"):
                return f"Added the namespace {new.removesuffix(suffix)} to match the model's topics."
            return f"Replaced the namespace {old} with {new} to match the model's topics."
        return None

    @property
    def notices(self) -> tuple[str, ...]:
        """Sentences that describe what `bind` inferred."""
        return (*filter(None, [self.namespace_notice]), *self._binding.notices)

    def match_names(self, model_names: Collection[str], source_names: Collection[str]) -> dict[str, str]:
        """Map each of `model_names` that has a match to its source name.

        Among several matches, a remapped name is preferred, and then one with identical letter case.
        """
        candidates: dict[str, list[str]] = defaultdict(list)
        for source in source_names:
            candidates[self._to_key(source)].append(source)
        return {
            name: max(candidates[key], key=lambda source: (normalize_name(source) != key, source == name))
            for name in model_names
            if (key := normalize_name(name)) in candidates
        }

    def get_source_keys(self, source_names: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Return the `source_keys` with which each learned topic among `source_names` must be decoded."""
        matches = self.match_names(self.schema.signals, source_names)
        return {source: self.schema.source_keys.get(name, ()) for name, source in matches.items()}

    def resolve_frame_stream(self, name: str, modality: str | None = None) -> str | None:
        """Return the model's frame stream that `name` matches, or else its only stream of `modality`.

        `modality` defaults to that of `schema.primary_streams`.
        """
        fallbacks = self.schema.primary_streams if modality is None else self.schema.get_streams(modality)
        matches = self._match_transports(self.schema.frame_streams if modality is None else fallbacks, [name])
        return matches.get(name, fallbacks[0] if len(fallbacks) == 1 else None)

    def map_columns(self, stream: str, channels: tuple[str, ...]) -> tuple[Array, Array]:
        """Return the indices of the learned `channels`, and the model's column for each."""
        if (stream, channels) not in self._column_maps:
            matches = self.match_names(self.schema.channels, channels)
            indices = {channel: index for index, channel in enumerate(channels)}
            sources = {
                column: indices[matches[name]]
                for column, name in enumerate(self.schema.channels)
                if name in matches
            }
            exact_columns = set(sources)
            for index, channel in enumerate(channels):
                column = self._match_suffix(stream, self._to_key(channel))
                if column is not None and column not in exact_columns:
                    self._require_unique_match(column, channel)
                    sources[column] = index
            source_columns = np.array(list(sources.values()), int)
            self._column_maps[stream, channels] = source_columns, np.array(list(sources), int)
        return self._column_maps[stream, channels]

    def rename_samples(self, samples: Samples) -> Samples:
        """Return the learned channels of `samples`, under the model's names."""
        source_columns, model_columns = self.map_columns(samples.stream, samples.channels)
        channels = tuple(map(self.schema.channels.__getitem__, model_columns.tolist()))
        return Samples(samples.stream, channels, samples.times, samples.values.take(source_columns, axis=1))

    def align_batch(self, batch: Batch, start: float = 0.0, starts_segment: bool = False) -> Block:
        """Rename and scale the frames of `batch`, and merge its samples into the model's signal matrix."""
        frames = [
            frame if frame.stream == name else replace(frame, stream=name)
            for frame in batch.frames
            if (name := self.frame_streams.get(frame.stream))
        ]
        ranges = self.schema.pixel_ranges
        frames = [apply_pixel_range(f, ranges[f.stream]) if f.stream in ranges else f for f in frames]
        return Block(
            batch.until, frames, *self._merge_samples(batch.samples), starts_segment, start, batch.arrivals
        )

    def _to_key(self, source_name: str) -> str:
        return normalize_name(remap_name(source_name, self._normalized_remap))

    def _bind_frame_streams(
        self, streams: Collection[Stream], substitutes: Container[str] | None
    ) -> _Binding:
        frame_streams: dict[str, str] = {}
        previous_sources = dict(self._binding.previous_sources)
        notices, warnings = [], list(self.warnings)
        for modality in dict.fromkeys(self.schema.frame_streams.values()):
            targets = self.schema.get_streams(modality)
            sources = [stream.name for stream in streams if stream.kind == modality]
            matches, target = self._match_transports(targets, sources), targets[0]
            if not matches and len(targets) == 1:
                candidates = deduplicate_transports(
                    s for s in sources if substitutes is None or s in substitutes
                )
                if target in previous_sources:
                    matches = {source: target for source in sources if source == previous_sources[target]}
                elif len(candidates) == 1:
                    matches = {candidates[0]: target}
                    notices.append(
                        f"Using {candidates[0]}, the only {modality} stream, as the model's {target}."
                    )
                elif candidates:
                    warnings.append(
                        f"The model's {modality} stream {target} matches none of {format_list(candidates)}. "
                        f"Choose one with --remap TOPIC={target}."
                    )
            frame_streams |= matches
            previous_sources |= {name: source for source, name in matches.items()}
        return replace(
            self._binding,
            frame_streams=frame_streams,
            previous_sources=previous_sources,
            notices=tuple(notices),
            warnings=tuple(warnings),
        )

    def _match_transports(
        self, model_names: Collection[str], source_names: Collection[str]
    ) -> dict[str, str]:
        """Map source names to `model_names`: by name, or else as another transport of the same camera."""
        matches = {source: name for name, source in self.match_names(model_names, source_names).items()}
        for name in model_names:
            base = strip_transport(normalize_name(name))
            unmatched = [
                s for s in source_names if s not in matches and strip_transport(self._to_key(s)) == base
            ]
            if unmatched and name not in matches.values():
                matches[select_transport(sorted(unmatched))] = name
        return matches

    def _select_signal_streams(self, source_names: Collection[str]) -> list[str]:
        signals = self.schema.signals
        if not signals or TABLE_STREAM in signals:
            return list(source_names) if signals else []
        matches = {TABLE_STREAM, *self.match_names(signals, source_names).values()}
        return [
            name
            for name in source_names
            if name in matches
            or any(old.startswith(f"{normalize_name(name)}/") for old in self._normalized_remap)
        ]

    @cached_property
    def _columns_by_key(self) -> dict[str, int]:
        return {normalize_name(channel): column for column, channel in enumerate(self.schema.channels)}

    @cached_property
    def _table_keys(self) -> set[str]:
        return set(map(normalize_name, self.schema.signals.get(TABLE_STREAM, ())))

    def _match_suffix(self, stream: str, key: str) -> int | None:
        """Return the only model column that differs from `key` by a topic prefix, on either side."""
        if key in self._columns_by_key:
            return None
        is_table = stream == TABLE_STREAM
        matches = [
            name for name in self._table_keys if key.endswith(f"/{name}") and (not is_table or "/" in name)
        ]
        matches += [name for name in self._columns_by_key if name.endswith(f"/{key}")] if is_table else []
        return self._columns_by_key[matches[0]] if len(matches) == 1 else None

    def _require_unique_match(self, column: int, channel: str) -> None:
        first = self._suffix_matches.setdefault(column, channel)
        if normalize_name(first) != normalize_name(channel):
            raise NeophobeError(
                f"Both {first} and {channel} match the learned channel {self.schema.channels[column]}. "
                "Rename the wrong one with --remap OLD=NEW."
            )

    def _merge_samples(self, samples: Sequence[Samples]) -> tuple[Array, Array]:
        """Return increasing times (n,) and values (n, the model's channels), with NaN for missing samples."""
        parts = [(part, *self.map_columns(part.stream, part.channels)) for part in samples]
        parts = [(part, sources, columns) for part, sources, columns in parts if len(sources)]
        times = (
            parts[0][0].times if len(parts) == 1 else np.concatenate([[], *(p.times for p, _, _ in parts)])
        )
        is_increasing = len(times) < 2 or (len(parts) == 1 and bool((times[1:] > times[:-1]).all()))
        if is_increasing and len(parts) == 1 and len(parts[0][2]) == len(self.schema.channels):
            part, sources, columns = parts[0]
            values = part.values.take(sources[columns.argsort()], axis=1)
            if not np.isnan(values).any():  # the common case, which needs no merge
                return times, values
        times = times if is_increasing else np.unique(times)
        values = np.full((len(times), len(self.schema.channels)), np.nan)
        for part, sources, columns in parts:
            part_values = part.values.take(sources, axis=1)
            if is_increasing:
                values[: len(part_values), columns] = part_values
            else:
                rows, indices = np.nonzero(~np.isnan(part_values))
                values[times.searchsorted(part.times)[rows], columns[indices]] = part_values[rows, indices]
        has_value = ~np.isnan(values).all(axis=1)
        return (times, values) if has_value.all() else (times[has_value], values[has_value])


def strip_namespaces(recordings: Sequence[Collection[str]]) -> list[dict[str, str]]:
    """Given each recording's topics, return its remap that removes a robot namespace such as `/amr01`.

    A namespace identifies a robot if it differs between recordings. Two namespaces of one topic in the same
    recording, such as `/left` and `/right`, are parts of one robot.
    """
    remaps: list[dict[str, str]] = [{} for _ in recordings]
    for depth in range(MAX_NAMESPACE_DEPTH, 0, -1):
        # relative topic -> recording index -> the namespaces that contain it
        occurrences: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for index, topics in enumerate(recordings):
            for parts in (topic.strip("/").split("/") for topic in topics if topic.startswith("/")):
                occurrences["/".join(parts)][index].add("")
                if len(parts) > depth:
                    occurrences["/".join(parts[depth:])][index].add("/".join(parts[:depth]))
        prefixes = [{"/".join(t.strip("/").split("/")[:depth]) for t in topics} for topics in recordings]
        common_prefixes = set.intersection(*prefixes)
        candidates: dict[int, set[str]] = defaultdict(set)
        for by_recording in occurrences.values():
            last_parts = {namespace.rpartition("/")[2] for namespace in set().union(*by_recording.values())}
            if len(last_parts) > 1 and all(len(namespaces) == 1 for namespaces in by_recording.values()):
                for index, namespaces in by_recording.items():
                    candidates[index] |= namespaces - common_prefixes - {""}
        for index, namespaces in candidates.items():
            if len(namespaces) == 1 and not remaps[index]:
                prefix = f"/{namespaces.pop()}"
                remaps[index] = {
                    t: t.removeprefix(prefix) for t in recordings[index] if t.startswith(f"{prefix}/")
                }
    return remaps


def infer_namespace_remap(
    schema: StreamSchema, source_names: Collection[str], remap: Mapping[str, str]
) -> dict[str, str]:
    """Return the remap for a source that has the learned topics in another namespace.

    Names that the user's `remap` covers are not considered. Raise NeophobeError if several namespaces match.
    """
    remap = {normalize_name(old): new for old, new in remap.items()}
    learned = {normalize_name(name) for name in schema.streams if name.startswith("/")}
    known = learned | set(map(normalize_name, schema.unlearned_streams))
    present = {normalize_name(remap_name(name, remap)) for name in source_names}
    topics = [name for name in source_names if name.startswith("/") and remap_name(name, remap) == name]
    unknown = set(map(normalize_name, topics)) - known
    matches: dict[tuple[str, str], set[str]] = defaultdict(set)  # (source, model) prefix -> learned topics
    for topic in unknown:
        # The longest common suffix decides: /amr09/left/joints is /left/joints, and never /right/joints.
        pairs = {name: prefixes for name in known if (prefixes := _find_differing_prefixes(topic, name))}
        shortest = min((old for old, _ in pairs.values()), key=len, default="")
        for name in pairs.keys() & (learned - present):
            if pairs[name][0] == shortest:
                matches[pairs[name]].add(name)
    match_counts = {}
    for (old, new), matched in matches.items():
        members = {name for name in learned if name.startswith(new)}
        members = (members & set(map(normalize_name, schema.namespaced_streams))) or members
        # While the robot publishes under the learned names, a missing topic is a fault and has no substitute.
        is_known_namespace = old and any(f"{name}/".startswith(old) for name in known)
        is_fleet_model = not new and schema.namespaced_streams  # expects a namespace, whatever is missing
        if (
            not is_known_namespace
            and not members & present
            and (is_fleet_model or 2 * len(matched) >= len(members))
        ):
            match_counts[old, new] = len(matched)
    best = sorted(pair for pair, count in match_counts.items() if count == max(match_counts.values()))
    if not best:
        return {}
    old, new = (f"/{prefix.rstrip('/')}" for prefix in best[0])
    if len(best) > 1:
        raise NeophobeError(
            f"The learned topics are in several namespaces: {format_list([f'/{pair[0]}' for pair in best])}. "
            f"Choose one, for example with --remap {old}={new}."
        )
    if old != "/":
        return {old: new}
    return {topic: name for topic in topics if (name := f"{new}/{normalize_name(topic)}")[1:] in known}


def _find_differing_prefixes(first: str, second: str) -> tuple[str, str] | None:
    """Strip the common path suffix of two topics. Return the prefixes if both can be namespaces."""
    first_parts, second_parts = first.split("/"), second.split("/")
    if first_parts[-1] != second_parts[-1]:
        return None
    while first_parts and second_parts and first_parts[-1] == second_parts[-1]:
        first_parts, second_parts = first_parts[:-1], second_parts[:-1]
    if max(len(first_parts), len(second_parts)) > MAX_NAMESPACE_DEPTH:
        return None
    return "".join(f"{part}/" for part in first_parts), "".join(f"{part}/" for part in second_parts)
