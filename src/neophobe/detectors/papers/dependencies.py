"""Access to the libraries of the `papers` extra, which only training needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from neophobe.errors import NeophobeError
from neophobe.support.compute import Cores

if TYPE_CHECKING:
    import torch


def require_library(library: str) -> None:
    try:
        import_module(library)
    except ImportError as error:
        raise NeophobeError(
            f"Learning with this method needs {library}, from the extra 'papers'. "
            "In neophobe's source directory, run: pip install '.[papers]'"
        ) from error


@contextmanager
def configure_torch(seed: int, cores: Cores) -> Iterator[torch.device]:
    """Set PyTorch's seed and thread count, yield the training device, and restore both afterwards."""
    import torch

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(cores.workers * cores.threads)
    try:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            yield torch.device("cuda" if torch.cuda.is_available() else "cpu")
    finally:
        torch.set_num_threads(previous_thread_count)
