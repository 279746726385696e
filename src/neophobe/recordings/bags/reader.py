"""Reads a ROS 1 or ROS 2 bag: opens its files, merges their chunks by timestamp and decodes the messages."""

from __future__ import annotations

import re
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import zstandard

from neophobe.data import SIGNALS, Array, Batch, Frame, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings.bags.clock_resets import remove_clock_resets
from neophobe.recordings.bags.mcap import McapFile
from neophobe.recordings.bags.ros1 import Ros1File
from neophobe.recordings.bags.sqlite import SqliteFile
from neophobe.recordings.bags.storage import (
    Chunk,
    Connection,
    MessageBuffer,
    Storage,
    decompress,
    require_chunk_size,
)
from neophobe.recordings.batching import merge_small_batches, split_by_load
from neophobe.recordings.clock import (
    MAX_RATE_HZ,
    UNSET_TIMESTAMP_NS,
    RelativeClock,
    find_start_after_unset,
    infer_unix_unit,
    require_plausible_rate,
)
from neophobe.recordings.formats import ROSBAG2_SUFFIXES, list_directory
from neophobe.recordings.messages.decoder import MessageDecoder
from neophobe.recordings.reader import DataLossWarning, Reader, Stream
from neophobe.support.formatting import format_list
from neophobe.support.limits import (
    MAX_BATCH_FRAMES,
    MAX_BATCH_ROWS,
    MAX_BUFFERED_BYTES,
    MAX_CHUNK_BYTES,
    MAX_COMPRESSION_RATIO,
)

_MERGE_BYTES = 4 << 20  # bytes loaded before each merge; also the maximum size of a batch's signal messages
_UNKNOWN_CONNECTION = -1
# Source keys are inferred from a topic's first messages, up to either limit.
_KEY_SAMPLE_MESSAGES, _KEY_SAMPLE_NS = 512, 20 * 10**9
_MAX_JITTER_NS = 10**6  # a smaller backward step within a topic is not reported
_MAX_REPEATED_FRACTION = 0.1  # of a topic's timestamps, beyond which they are reported
# Applies if the first timestamp would be a date in microseconds, which makes 10 Hz appear as 10 kHz.
_MAX_SUSPECT_RATE_HZ = 5000


@dataclass(frozen=True)
class _ChunkEntry:
    start_ns: int
    chunk: Chunk
    connection_indices: Mapping[int, int]  # the file's connection id -> index into the bag's connections


class BagReader(Reader):
    library_errors = (sqlite3.Error,)

    def _open(self) -> None:
        for path in self.options.message_paths:
            if not path.exists():
                raise NeophobeError(f"--msg {path} does not exist.")
        storages = self._open_directory() if self.path.is_dir() else [self._open_best_copy(self.path)]
        resets = remove_clock_resets(storages)
        self._is_truncated = not all(storage.is_complete for storage in storages)
        self._index_chunks(storages)
        self._unordered_indices: set[int] = set()
        self._start_ns = self._entries[0].start_ns
        if self._start_ns <= UNSET_TIMESTAMP_NS:
            timestamps = (messages.timestamps for messages in self._iter_sorted_messages(()))
            self._start_ns = find_start_after_unset(self, self._start_ns, timestamps)
        self.origin = self._start_ns / 1e9
        if resets:
            times = format_list([self._format_time(reset) for reset in resets], 3)
            self.warn(f"The clock was reset at {times}. The runs were read in sequence.")
        for storage in storages:
            if not storage.is_complete:
                end = self._format_time(storage.end_ns)
                self.warn(
                    DataLossWarning(f"The bag is truncated or was not closed. Its intact part ends at {end}.")
                )
        self.streams = self._classify_streams()

    def _open_directory(self) -> list[Storage]:
        """Open the parts of a rosbag2 directory, and warn of those that are missing or unreadable."""
        paths = list_directory(self.path, ROSBAG2_SUFFIXES)
        paths = [path for path in paths if not path.with_name(f"{path.name}.zstd").exists()]
        storages = []
        for path in paths:
            try:
                storages.append(self._open_best_copy(path))
            except NeophobeError:
                if len(paths) == 1:
                    raise
                self.warn(DataLossWarning(f"{path.name} cannot be read, and was skipped."))
        if (metadata := self.path / "metadata.yaml").exists():
            names = set(re.findall(r"[^\s/\"']+\.(?:mcap|db3)\b", metadata.read_text("utf-8", "replace")))
            if len(names) > len(paths):
                warning = f"metadata.yaml lists {len(names)} files, but the directory has {len(paths)}."
                self.warn(DataLossWarning(warning))
        elif storages:
            storages[-1].is_complete = False
        return storages

    def _open_best_copy(self, path: Path) -> Storage:
        """Open `path`, or its uncompressed sibling if that is more complete.

        Both recording and playback leave a file next to its `.zstd`, and either may be partially written.
        """
        uncompressed = path.with_suffix("")
        if path.suffix.lower() != ".zstd" or not uncompressed.is_file():
            return self._open_storage(path)
        copies = []
        for candidate in (uncompressed, path):
            with suppress(NeophobeError):
                copies.append(self._open_storage(candidate))
                if copies[-1].is_complete:
                    return copies[-1]
        return max(copies, key=lambda storage: storage.end_ns) if copies else self._open_storage(uncompressed)

    def _open_storage(self, path: Path) -> Storage:
        if path.suffix.lower() == ".zstd":
            compressed, path = path, self._create_temporary_directory() / path.stem
            with compressed.open("rb") as source, path.open("wb") as target, suppress(zstandard.ZstdError):
                limit = MAX_CHUNK_BYTES + MAX_COMPRESSION_RATIO * compressed.stat().st_size
                reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
                while block := reader.read1(1 << 17):
                    if target.tell() + target.write(block) > limit:
                        raise NeophobeError(
                            f"{compressed.name} decompresses beyond the limit of {limit >> 20:,} MiB. "
                            "If that is intended, decompress it with zstd first."
                        )
        if path.suffix.lower() != ".db3":
            return McapFile(path) if path.suffix.lower() == ".mcap" else Ros1File(path)
        log = path.with_name(f"{path.name}-wal")
        if not log.exists() or not log.stat().st_size:
            return SqliteFile(path)
        # The write-ahead log has the last messages before a crash. A checkpoint writes, so it needs a copy.
        copy = self._create_temporary_directory() / path.name
        shutil.copyfile(path, copy)
        shutil.copyfile(log, copy.with_name(log.name))
        with closing(sqlite3.connect(copy)) as database, suppress(sqlite3.DatabaseError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        storage = SqliteFile(copy)
        storage.is_complete = False
        return storage

    def _create_temporary_directory(self) -> Path:
        """Return a directory that is deleted when this reader is garbage collected."""
        directory = tempfile.mkdtemp(prefix="neophobe-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return Path(directory)

    def _index_chunks(self, storages: list[Storage]) -> None:
        """Number the distinct connections of all `storages`, and sort their chunks by start time."""
        connections: dict[Connection, int] = {}
        self._entries: list[_ChunkEntry] = []
        for storage in storages:
            indices = {
                connection_id: connections.setdefault(connection, len(connections))
                for connection_id, connection in storage.connections.items()
            }
            self._entries += [
                _ChunkEntry(chunk.start_ns, chunk, indices)
                for chunk in storage.chunks
                if chunk.start_ns is not None
            ]
        if not self._entries or not connections:
            is_intact = storages and not self._is_truncated
            raise NeophobeError(f"the bag contains no {'' if is_intact else 'intact '}messages.")
        self._connections = list(connections)
        self._entries.sort(key=lambda entry: entry.start_ns)

    def _create_decoders(self, topics: Collection[str] | None = None) -> dict[int, MessageDecoder]:
        """Return a new decoder for each connection of `topics` (by default all), by connection index."""
        return {
            index: MessageDecoder(
                **vars(connection), message_paths=self.options.message_paths, warn=self.warn
            )
            for index, connection in enumerate(self._connections)
            if topics is None or connection.topic in topics
        }

    def _classify_streams(self) -> dict[str, Stream]:
        """Return each topic's stream. Where the type does not determine it, read the first valid message."""
        decoders = self._create_decoders()
        pending = {index for index, decoder in decoders.items() if not decoder.is_classified}
        for index, messages in self._iter_connection_chunks(pending):
            if any(map(decoders[index].classify_stream, messages.get_payloads())):
                pending.remove(index)
        self._connection_kinds = [decoder.stream.kind for decoder in decoders.values()]
        streams: dict[str, Stream] = {}
        candidates = (decoder.stream for decoder in decoders.values())
        for stream in sorted(candidates, key=lambda stream: (stream.name, stream.kind == "skipped")):
            if streams.setdefault(stream.name, stream).kind != stream.kind:
                self.warn(f"{stream.name} also has messages of the type {stream.type}, which were skipped.")
        return streams

    def _assign_source_keys(self, decoders: Mapping[int, MessageDecoder]) -> None:
        """Set the `source_keys` of signal `decoders`. Infer them for topics that have no entry yet."""
        decoders = {index: decoder for index, decoder in decoders.items() if decoder.stream.kind == SIGNALS}
        heads: dict[int, list[tuple[int, bytes]]] = {
            index: [] for index, decoder in decoders.items() if decoder.stream.name not in self.source_keys
        }
        pending = set(heads)
        for index, messages in self._iter_connection_chunks(pending):
            head, messages = heads[index], messages[:_KEY_SAMPLE_MESSAGES]
            head += zip(messages.timestamps.tolist(), messages.get_payloads(), strict=True)
            if len(head) >= _KEY_SAMPLE_MESSAGES or (head and head[-1][0] - head[0][0] > _KEY_SAMPLE_NS):
                pending.remove(index)
        for index, head in heads.items():
            keys = decoders[index].infer_source_keys(sorted(head, key=lambda message: message[0]))
            topic = decoders[index].stream.name
            self.source_keys[topic] = self.source_keys.get(topic) or keys
        for decoder in decoders.values():
            decoder.source_keys = self.source_keys[decoder.stream.name]

    def _iter_connection_chunks(self, pending: set[int]) -> Iterator[tuple[int, MessageBuffer]]:
        """Yield each chunk's messages for each connection index that the caller has left in `pending`."""
        for entry in self._entries:
            connection_ids = entry.chunk.connection_ids or entry.connection_indices
            if present := pending.intersection(map(entry.connection_indices.get, connection_ids)):
                messages = self._load_chunk(entry, present)
                yield from ((i, self._decompress(messages[messages.connection_ids == i])) for i in present)

    def batches(self, streams: Collection[str], arrival_streams: Collection[str] = ()) -> Iterator[Batch]:
        """Override the default, since a bag has the timestamps of `arrival_streams` without decoding them."""
        return self._run_pass(streams, partial(self._read, pixels=True, arrival_streams=arrival_streams))

    def _read(
        self, streams: set[str], pixels: bool, arrival_streams: Collection[str] = ()
    ) -> Iterator[Batch]:
        batches = self._iter_batches(streams, pixels, arrival_streams)
        return merge_small_batches(batches) if pixels else batches

    def _iter_batches(
        self, streams: set[str], decode_frames: bool, arrival_streams: Collection[str]
    ) -> Iterator[Batch]:
        decoders = {
            index: decoder
            for index, decoder in self._create_decoders(streams).items()
            if self._connection_kinds[index] == self.streams[decoder.stream.name].kind
        }
        self._assign_source_keys(decoders)
        is_selected, has_frames = np.zeros((2, len(self._connections)), bool)
        for index, decoder in decoders.items():
            is_selected[index], has_frames[index] = True, decoder.stream.has_frames
        topics = np.array([connection.topic for connection in self._connections], object)
        topic_masks = {topic: topics == topic for topic in arrival_streams}
        clock = RelativeClock(self, self._start_ns)
        required_indices = [index for index in decoders if decode_frames or not has_frames[index]]
        for number, messages in enumerate(self._iter_sorted_messages(required_indices)):
            if number == 0:
                max_rate_hz = _MAX_SUSPECT_RATE_HZ if infer_unix_unit(self._start_ns) == "us" else MAX_RATE_HZ
                advice = "A bag's timestamps must be in nanoseconds."
                require_plausible_rate(messages.timestamps, "the messages", max_rate_hz, advice=advice)
            times, indices = clock.to_seconds(messages.timestamps), messages.connection_ids
            # A message's load is the fraction of a batch that it fills.
            row_loads = np.maximum(1 / MAX_BATCH_ROWS, messages.sizes / _MERGE_BYTES) * is_selected[indices]
            loads = np.where(has_frames[indices] & decode_frames, 1 / MAX_BATCH_FRAMES, row_loads)
            for rows in split_by_load(times, loads):
                batch = self._decode_batch(times[rows], messages[rows], decoders, decode_frames)
                arrivals = {topic: times[rows][mask[indices[rows]]] for topic, mask in topic_masks.items()}
                yield replace(batch, arrivals=arrivals)

    def _decode_batch(
        self,
        times: Array,
        messages: MessageBuffer,
        decoders: Mapping[int, MessageDecoder],
        decode_frames: bool,
    ) -> Batch:
        frames: list[Frame] = []
        samples: list[Samples] = []
        for index in decoders.keys() & np.flatnonzero(np.bincount(messages.connection_ids)).tolist():
            decoder, rows = decoders[index], messages.connection_ids == index
            if decoder.stream.kind == SIGNALS:
                buffer = self._decompress(messages[rows])
                samples += decoder.decode_packed_samples(
                    times[rows], buffer.data, buffer.offsets, buffer.sizes
                )
            elif decode_frames:
                payloads = self._decompress(messages[rows]).get_payloads()
                frames += decoder.frames(list(zip(times[rows].tolist(), payloads, strict=True)))
            else:
                frames += [Frame.from_error(decoder.stream.name, time) for time in times[rows].tolist()]
        for part in samples:
            repeat_count = np.count_nonzero((np.diff(part.times) == 0) & (part.times[1:] > 0))
            if repeat_count > max(_MAX_REPEATED_FRACTION * len(part.times), 10):
                self.warn(
                    f"Many messages on {part.stream} share a timestamp. Only the last of each is scored."
                )
        return Batch(float(times[-1]), sorted(frames, key=lambda frame: frame.time), samples)

    def _read_texts(self, channel: str) -> Iterator[tuple[float, str]]:
        topics = [name for name, stream in self.streams.items() if channel in stream.text_channels]
        decoders, clock = self._create_decoders(topics), RelativeClock(self, self._start_ns)
        for messages in self._iter_sorted_messages(decoders):
            rows = np.isin(messages.connection_ids, list(decoders))
            times, buffer = clock.to_seconds(messages.timestamps)[rows], self._decompress(messages[rows])
            indices = buffer.connection_ids.tolist()
            for time, index, payload in zip(times.tolist(), indices, buffer.get_payloads(), strict=True):
                if (text := decoders[index].decode_text(channel, payload)) is not None:
                    yield time, text

    def _iter_sorted_messages(self, required_indices: Collection[int]) -> Iterator[MessageBuffer]:
        """Yield all messages in timestamp order. Equal timestamps are never split between two buffers.

        Only the connections in `required_indices` have payloads.
        """
        buffers: list[MessageBuffer] = []
        carried_bytes = loaded_bytes = message_count = 0
        time_ranges: dict[int, tuple[int, int]] = {}  # of each connection's previous chunk
        for next_index, entry in enumerate(self._entries, 1):
            buffers.append(self._load_chunk(entry, required_indices))
            self._report_backward_steps(buffers[-1], time_ranges, required_indices)
            loaded_bytes += buffers[-1].nbytes
            is_last = next_index == len(self._entries)
            if loaded_bytes < max(_MERGE_BYTES, carried_bytes) and not is_last:
                continue
            merged = MessageBuffer.concatenate(buffers)
            merged = merged[np.argsort(merged.timestamps, kind="stable")]
            # No later chunk contains a timestamp before the start of the next one.
            ready_count = (
                len(merged)
                if is_last
                else int(merged.timestamps.searchsorted(self._entries[next_index].start_ns))
            )
            buffers = [merged[ready_count:].copy_compact()]
            carried_bytes, loaded_bytes = buffers[0].nbytes, 0
            if carried_bytes > MAX_BUFFERED_BYTES // 2:
                raise NeophobeError("the messages are too far out of order. Sort the bag by time first.")
            self.progress = next_index / len(self._entries)
            message_count += ready_count
            if ready_count:
                yield merged[:ready_count]
        if not message_count:
            raise NeophobeError("the bag contains no intact messages.")

    def _report_backward_steps(
        self, messages: MessageBuffer, time_ranges: dict[int, tuple[int, int]], indices: Collection[int]
    ) -> None:
        """Warn once for each connection whose messages were not written in timestamp order."""
        for index in set(indices).intersection(np.flatnonzero(np.bincount(messages.connection_ids)).tolist()):
            timestamps = messages.timestamps[messages.connection_ids == index]
            # Chunks are not loaded in write order, so only an overlap with the previous one is a step.
            first_ns, last_ns = time_ranges.get(index, (0, 0))
            steps = np.diff(timestamps, prepend=last_ns if timestamps[0] >= first_ns else 0)
            time_ranges[index] = int(timestamps[0]), int(timestamps[-1])
            if steps.min() < -_MAX_JITTER_NS and index not in self._unordered_indices:
                self._unordered_indices.add(index)
                row, topic = np.argmax(steps < -_MAX_JITTER_NS), self._connections[index].topic
                self.warn(
                    f"The timestamps of {topic} step back by {-steps[row] / 1e9:.3g} s to "
                    f"{self._format_time(int(timestamps[row]))}. Its messages were sorted."
                )

    def _load_chunk(self, entry: _ChunkEntry, required_indices: Collection[int]) -> MessageBuffer:
        """Return the valid messages of a chunk, with the bag's connection indices as `connection_ids`."""
        index_by_id = entry.connection_indices
        messages = entry.chunk.load([key for key, index in index_by_id.items() if index in required_indices])
        ids, inverse = np.unique(messages.connection_ids, return_inverse=True)
        indices = np.array([index_by_id.get(i, _UNKNOWN_CONNECTION) for i in ids.tolist()], np.int64)[inverse]
        is_valid = entry.chunk.contains(messages.timestamps) & (indices != _UNKNOWN_CONNECTION)
        is_truncated_tail = self._is_truncated and entry is self._entries[-1]  # `_open` has warned of it
        if not (is_valid.all() and (messages.is_intact or is_truncated_tail)):
            time = self._format_time(entry.start_ns)
            self.warn(DataLossWarning(f"The bag is corrupt after {time}, and some messages there are lost."))
        sizes = messages.sizes * np.isin(indices, list(required_indices))
        messages = replace(messages, connection_ids=indices, sizes=sizes)[is_valid]
        return messages.copy_compact() if 4 * messages.sizes.sum() < len(messages.data) else messages

    def _decompress(self, messages: MessageBuffer) -> MessageBuffer:
        """Undo rosbag2's per-message compression. No CDR message starts with the zstd magic number."""
        is_cdr = len(messages) and self._connections[messages.connection_ids[0]].wire == "cdr"
        if not (is_cdr and messages.data.startswith(zstandard.FRAME_HEADER, messages.offsets[0])):
            return messages
        payloads, size, compressed_size = [], 0, int(messages.sizes.sum())
        for payload in messages.get_payloads():
            payloads.append(decompress(payload, "zstd"))
            require_chunk_size(size := size + len(payloads[-1]), compressed_size)
        return MessageBuffer.from_payloads(messages.timestamps, messages.connection_ids, payloads)

    def _format_time(self, timestamp_ns: int) -> str:
        return f"{max(timestamp_ns - self._start_ns, 0) / 1e9:.1f} s"
