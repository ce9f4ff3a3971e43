"""Joins passages from several sources into the one line of text that the user watches."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ...engine.channel import Delta, Event

BATCH_SECONDS = 0.05
BROKEN_OFF = "…\n\n*That reply broke off. Here it is again.*"


@dataclass
class _Passage:
    """The text of one message."""

    pieces: list[str] = field(default_factory=list)
    sent: int = 0  # pieces
    complete: bool = False


class TextStream:
    """Sends the first piece at once and the rest in batches, one passage after another."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._open: dict[Hashable, _Passage] = {}  # the first is live; parallel models wait
        self._shown: set[str] = set()
        self._batch: list[str] = []
        self._last = ""  # the latest passage that has gone out whole
        self._broken = ""  # what went out of a passage whose model then failed
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, source: Hashable, text: str) -> None:
        self._open.setdefault(source, _Passage()).pieces.append(text)
        self._advance()

    def complete(self, source: Hashable) -> None:
        if passage := self._open.get(source):
            passage.complete = True
            self._shown.add("".join(passage.pieces).strip())
            self._advance()

    def break_off(self, source: Hashable) -> None:
        """A retry or a fallback may follow. If it begins alike, the user never notices."""
        if (passage := self._open.pop(source, None)) and passage.sent:
            self._broken = "".join(passage.pieces)
        self._advance()

    def say(self, text: str) -> None:
        """Shows what a whole message adds to the text that has been streamed."""
        said = text.strip()
        unfinished = ["".join(passage.pieces).strip() for passage in self._open.values()]
        if not said or said in self._shown or said in unfinished:
            return
        self._shown.add(said)
        is_idle = not (self._open or self._broken)
        if is_idle and self._last and said.startswith(self._last):
            self._send(said.removeprefix(self._last))
            self._last = said
        elif not (is_idle and self._last.endswith((f"\n{said}", f">{said}"))):  # after its thoughts
            self._open[object()] = _Passage([text], complete=True)
            self._advance()

    def end_step(self) -> None:
        """Nothing is being written now, whether or not each source said so."""
        for source in list(self._open):
            self.complete(source)

    def emit(self, event: Event) -> None:
        """Sends another event after the text that came before it."""
        self.flush()
        self._emit(event)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._batch:
            self._emit(Delta("".join(self._batch)))
            self._batch.clear()

    def _advance(self) -> None:
        for source, passage in list(self._open.items()):
            if passage.sent < len(passage.pieces):
                text = "".join(passage.pieces[passage.sent :])
                if not passage.sent:
                    if self._broken.startswith(text) and not passage.complete:
                        return
                    text = self._opening(text)
                self._send(text)
                passage.sent = len(passage.pieces)
            if not passage.complete:
                return
            del self._open[source]
            self._last = "".join(passage.pieces).strip()

    def _opening(self, text: str) -> str:
        """The start of a passage, fitted to what went before."""
        broken, self._broken = self._broken, ""
        if not broken:
            return f"\n\n{text}" if self._started else text
        return text.removeprefix(broken) if text.startswith(broken) else f"{BROKEN_OFF}\n\n{text}"

    def _send(self, text: str) -> None:
        if not text:
            return
        self._batch.append(text)
        if not self._started:
            self._started = True
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
