"""LangGraph's private names, and those that only its later releases have.

Each has a test that fails when it changes.
"""

from typing import TYPE_CHECKING

from langgraph.checkpoint import base
from langgraph.checkpoint.serde import types

__all__ = [
    "Transcript",
    "TranscriptConflictError",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]

if TYPE_CHECKING or hasattr(base, "TranscriptConflictError"):
    TranscriptConflictError = base.TranscriptConflictError
    Transcript = types._Transcript
    TranscriptEntry = types._TranscriptEntry
    TranscriptRef = types._TranscriptRef
    TranscriptWrite = types._TranscriptWrite
else:  # with no TranscriptChannel, no value is of these types
    Transcript = TranscriptEntry = TranscriptRef = TranscriptWrite = type("Absent", (), {})
    TranscriptConflictError = Exception
