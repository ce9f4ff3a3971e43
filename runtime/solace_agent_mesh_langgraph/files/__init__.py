"""SAM's artifact store: a folder or a cloud bucket, shared with SAM 1.28 or SAM 2."""

from .artifacts import NO_STORE, Artifacts, make_artifacts
from .names import version_of

__all__ = ["NO_STORE", "Artifacts", "make_artifacts", "version_of"]
