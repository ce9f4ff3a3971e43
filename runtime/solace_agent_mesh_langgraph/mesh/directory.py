"""The agents on the mesh, as their cards announce them."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from ..jsontext import parse

# SAM 1.28 repeats a card every 10 seconds and SAM 2 every 60.
USUAL_ROUND_SECONDS = 12.0
SLOWEST_ROUND_SECONDS = 65.0
EXPIRY_SECONDS = 125.0
MAX_CARD_BYTES = 1 << 20
MAX_REPLICAS = 10_000  # of all agents together


@dataclass
class _Entry:
    card: dict[str, Any]
    heard: dict[str, float] = field(default_factory=dict)  # by replica


class Directory:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._began = self._swept = time.monotonic()
        self._replicas = 0
        self._news = asyncio.Event()

    @property
    def age(self) -> float:
        """For how long it has listened. There is no way to ask for cards."""
        return time.monotonic() - self._began

    def cards(self) -> list[dict[str, Any]]:
        return [card for name in sorted(self._entries) if (card := self.get(name))]

    def get(self, name: str) -> dict[str, Any] | None:
        entry = self._entries.get(name)
        fresh = entry and time.monotonic() - max(entry.heard.values()) < EXPIRY_SECONDS
        return entry.card if entry and fresh else None

    async def find(self, name: str, wait: float) -> dict[str, Any] | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while not self.get(name):
                    await self._news.wait()
        return self.get(name)

    def hear(self, payload: bytes, properties: dict[str, Any]) -> None:
        try:
            card = parse(payload) if len(payload) <= MAX_CARD_BYTES else None
        except ValueError:
            return
        if not (isinstance(card, dict) and isinstance(name := card.get("name"), str)):
            return
        replica = str(properties.get("instance_id") or "")
        self._sweep()
        self._drop(name, replica)
        if str(properties.get("removed")).lower() != "true" and self._replicas < MAX_REPLICAS:
            entry = self._entries.setdefault(name, _Entry(card))
            entry.card, entry.heard[replica] = card, time.monotonic()
            self._replicas += 1
            self._news.set()
            self._news.clear()

    def _drop(self, name: str, replica: str) -> None:
        entry = self._entries.get(name)
        if entry and replica in entry.heard:
            del entry.heard[replica]
            self._replicas -= 1
            if not entry.heard:
                del self._entries[name]

    def _sweep(self) -> None:
        now = time.monotonic()
        if now - self._swept < USUAL_ROUND_SECONDS:
            return
        self._swept = now
        for name, entry in list(self._entries.items()):
            for replica, heard in list(entry.heard.items()):
                if now - heard >= EXPIRY_SECONDS:
                    self._drop(name, replica)


def skill_names(card: dict[str, Any]) -> list[str]:
    match card:
        case {"skills": [*skills]}:
            return [
                str(each["name"]) for each in skills if isinstance(each, dict) and "name" in each
            ]
    return []


def is_internal(card: dict[str, Any]) -> bool:
    """SAM 2's mark on an agent that is hidden from its peers."""
    match card:
        case {"capabilities": {"extensions": [*extensions]}}:
            return any(map(_marks_internal, extensions))
    return False


def _marks_internal(extension: Any) -> bool:
    match extension:
        case {"uri": str(uri), "params": {"internal": True}}:
            return uri.endswith("/sam/internal")
    return False
