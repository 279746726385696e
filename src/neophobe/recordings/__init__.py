"""Reads bags, videos, images, tables, episodes and flight logs as batches of frames and samples."""

from neophobe.data import Batch, Frame, Samples
from neophobe.recordings.discovery import SkipCallback, SkippedFiles, expand_paths, find_recordings
from neophobe.recordings.opening import (
    RecordingInput,
    files_of,
    open_recording,
    resolve_recording,
    resolve_recordings,
)
from neophobe.recordings.reader import Reader, ReadOptions, Recording, Stream

__all__ = [
    "Batch",
    "Frame",
    "ReadOptions",
    "Reader",
    "Recording",
    "RecordingInput",
    "Samples",
    "SkipCallback",
    "SkippedFiles",
    "Stream",
    "expand_paths",
    "files_of",
    "find_recordings",
    "open_recording",
    "resolve_recording",
    "resolve_recordings",
]
