"""Exceptions for problems that the user can fix."""


class NeophobeError(Exception):
    """A problem with the input or the environment. The message names the cause and, if any, the fix."""


class CorruptFrameError(NeophobeError):
    """One frame cannot be decoded. Its neighbours may be intact."""
