"""What the tests share: real processes and servers, and callers that are written from the specs."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
