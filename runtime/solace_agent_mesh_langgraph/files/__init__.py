"""SAM's artifact store: a folder or a cloud bucket, shared with SAM 1.28 or SAM 2."""

from .artifacts import NO_STORE, Artifacts, StoreFailed, make_artifacts
from .names import is_stored, named_files, version_of

__all__ = [
    "NO_STORE",
    "Artifacts",
    "StoreFailed",
    "is_stored",
    "make_artifacts",
    "named_files",
    "version_of",
]
