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
# Gateways answer a request for cards in several messages, and none is marked as the last.
REPORT_SECONDS = 0.5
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
        self._complete_at = self._began + USUAL_ROUND_SECONDS
        self._replicas = 0
        self._news = asyncio.Event()

    @property
    def age(self) -> float:
        """For how long it has listened."""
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

    async def wait_until_complete(self, expecting: str = "") -> None:
        """Returns when that agent's card is here, or when all cards should be."""
        while not self.get(expecting) and (left := self._complete_at - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), left)

    def names_for(self, name: str) -> list[str]:
        """The agent of that name, or else the agents with that display name."""
        if self.get(name):
            return [name]
        visible = (card for card in self.cards() if not is_internal(card))
        return [card["name"] for card in visible if display_name(card) == name]

    def hear(self, payload: bytes, properties: dict[str, Any]) -> None:
        """Takes a card that an agent has published."""
        card = _parsed(payload, MAX_CARD_BYTES)
        if not (isinstance(card, dict) and isinstance(name := card.get("name"), str)):
            return
        replica = str(properties.get("instance_id") or "")
        self._sweep()
        self._drop(name, replica)
        if str(properties.get("removed")).lower() != "true":
            self._add(card, replica, time.monotonic())

    def hear_report(self, payload: bytes) -> None:
        """Takes the cards with which a SAM 2 gateway answers a request for them."""
        match _parsed(payload, 2 * MAX_CARD_BYTES):
            case {"cards": [*reports]}:
                self._complete_at = min(self._complete_at, time.monotonic() + REPORT_SECONDS)
                for report in reports:
                    self._add_reported(report)
                self._wake()

    def _add_reported(self, report: Any) -> None:
        match report:
            case {"card": {"name": str(name)} as card, "last_seen_ms": int(seen_ms)}:
                age_ms = max(int(time.time() * 1000) - seen_ms, 0)
                replica, entry = str(report.get("instance_id") or ""), self._entries.get(name)
                if age_ms >= EXPIRY_SECONDS * 1000:
                    return
                heard = time.monotonic() - age_ms / 1000
                if not entry or replica not in entry.heard or entry.heard[replica] < heard:
                    self._drop(name, replica)
                    self._add(dict(card), replica, heard)

    def _add(self, card: dict[str, Any], replica: str, heard: float) -> None:
        if self._replicas < MAX_REPLICAS:
            entry = self._entries.setdefault(card["name"], _Entry(card))
            entry.heard[replica] = heard
            if heard >= max(entry.heard.values()):
                entry.card = card
            self._replicas += 1
            self._wake()

    def _wake(self) -> None:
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


def display_name(card: dict[str, Any]) -> str:
    """What people call the agent. SAM 2's platform names the agents that it deploys by UUID."""
    shown = _extension(card, "display-name").get("display_name")
    return shown if isinstance(shown, str) and shown else str(card["name"])


def is_internal(card: dict[str, Any]) -> bool:
    """SAM 2's mark on an agent that is hidden from its peers."""
    return _extension(card, "sam/internal").get("internal") is True


def is_workflow(card: dict[str, Any]) -> bool:
    return _extension(card, "agent-type").get("type") == "workflow"


def _extension(card: dict[str, Any], name: str) -> dict[str, Any]:
    """The parameters of one of SAM's card extensions, if the card has it."""
    match card:
        case {"capabilities": {"extensions": [*extensions]}}:
            for extension in extensions:
                match extension:
                    case {"uri": str(uri), "params": dict(params)} if uri.endswith(f"/{name}"):
                        return params
    return {}


def _parsed(payload: bytes, max_bytes: int) -> Any:
    with contextlib.suppress(ValueError):
        return parse(payload) if len(payload) <= max_bytes else None
    return None
