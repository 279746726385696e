"""Recognizes neophobe's output files, so that no command replaces or deletes any other file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from neophobe.errors import NeophobeError

SIGNATURE_BYTES = 4096


@dataclass(frozen=True)
class OutputKind:
    """A type of output file. `matches` tests whether an existing, non-empty file has that type."""

    description: str
    matches: Callable[[Path], bool]

    @classmethod
    def from_signature(cls, description: str, pattern: str) -> OutputKind:
        """Return a kind whose files start with the regular expression `pattern`."""
        signature = re.compile(pattern.encode(), re.DOTALL)

        def has_signature(path: Path) -> bool:
            with path.open("rb") as file:
                return bool(signature.match(file.read(SIGNATURE_BYTES)))

        return cls(description, has_signature)

    def can_replace(self, path: Path) -> bool:
        """Return whether `path` is absent, an empty file, or an earlier output of this kind."""
        try:
            return not path.exists() or (path.is_file() and (not path.stat().st_size or self.matches(path)))
        except OSError as error:  # a concurrent command may have deleted it
            return isinstance(error, FileNotFoundError)

    def delete(self, path: Path) -> None:
        """Delete `path` if it is an earlier output of this kind."""
        if self.can_replace(path):
            path.unlink(missing_ok=True)

    def require_replaceable(self, path: Path) -> None:
        if not self.can_replace(path):
            raise NeophobeError(
                f"{path} exists and is not {self.description} written by neophobe, so it is not overwritten. "
                "Move it, or choose another output path."
            )

    def require_writable(self, path: Path) -> None:
        """Raise the error that writing `path` would raise. Call this before long work."""
        if re.match(r"\w{2,}:/", path.as_posix()):  # Path has collapsed the slashes of an address
            raise NeophobeError(f"The output must be a local path, not an address ({path.parts[0]}//).")
        self.require_replaceable(path)
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise NeophobeError(f"Cannot write {path}: {directory} is not a writable directory.")


# Each signature also matches the files of every released version.
_ZIP_ENTRY = r"PK\x03\x04.{26}"
_MCAP_HEADER = r"\x89MCAP0\r\n\x01.{16,20}"
_define = OutputKind.from_signature

_INTACT_MODEL = _define("a model", _ZIP_ENTRY + r'model\.json\{"format": \d')
# The suffix identifies a damaged model, which must remain replaceable.
MODEL = OutputKind(
    "a model", lambda path: path.resolve().suffix == ".neophobe" or _INTACT_MODEL.matches(path)
)
PAGE = _define("a page", r'<!doctype html>.*<link rel="icon" href="data:,">\s<title>[^<]* · neophobe</title>')
SCORES = _define("a score table", r"time,stream,detector,item,score,alarm,detail\n")
EVENTS = _define("an event list", r'\{\s*"recording": "[^\n]*",\s*"path": "')
EVIDENCE = _define("an evidence archive", _ZIP_ENTRY + r"[0-9a-f]{16}/card\.json|PK\x05\x06")
SCORE_BAG = _define("a bag of scores", _MCAP_HEADER + "neophobe(?! demo)")
FLEET_TABLE = _define("a summary table", r"recording,robot,day,verdict,events,score,seconds,why,path\r?\n")
TREND_TABLE = _define("a trend table", r"robot,name,day,level\r?\n")
EPISODE_LIST = _define("a list of episodes", r'{"episodes_to_keep": ')
AUDIT_TABLE = _define("an audit table", r"recording,verdict,score,why,path\r?\n")
DECISIONS = _define("a file of decisions", r'\{\s*("\w+": \{\s*"recording": |\})')
EVALUATION_TABLES = _define("a file of evaluation tables", r"(## [^\n]*\n\n\| [^\n]*\n\| --- \||\n\Z)")
EVALUATION_PLOT = _define("a plot", r'<svg xmlns[^>]* font-family="sans-serif" font-size="12" fill="#222">')
DEMO_BAG = _define("a simulated recording", _MCAP_HEADER + r"neophobe demo \(simulated data\)")
DEMO_LABELS = _define("the demo's labels", r"recording,start,end,label\n(run\d,\d+,\d+,\w+ tunnel\n)+\Z")
STATE = _define("a hidden state file", "")  # its name identifies it
