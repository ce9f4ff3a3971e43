"""Turns a graph's messages into the one line of text that the user watches."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from langchain_core.messages import AIMessage, AIMessageChunk

from ..engine.events import Delta, Event

BATCH_SECONDS = 0.05


@dataclass
class _Passage:
    """The text of one message."""

    pieces: list[str] = field(default_factory=list)
    sent: int = 0
    complete: bool = False


class TextStream:
    """Sends the first piece at once and the rest in batches, one message after another."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._open: dict[str | None, _Passage] = {}  # the first is live; parallel models wait
        self._shown: set[str] = set()
        self._batch: list[str] = []
        self._last = ""  # the latest passage that has gone out whole
        self._started = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, message: AIMessage) -> None:
        if not isinstance(message, AIMessageChunk):
            self.say(message.text)
            return
        if text := message.text:
            self._open.setdefault(message.id, _Passage()).pieces.append(text)
        if message.chunk_position == "last":
            self._complete(message.id)
        self._advance()

    def say(self, text: str) -> None:
        """Shows what a whole message adds to the text that has been streamed."""
        said = text.strip()
        unfinished = ["".join(passage.pieces).strip() for passage in self._open.values()]
        if not said or said in self._shown or said in unfinished:
            return
        self._shown.add(said)
        if not self._open and self._last and said.startswith(self._last):
            self._send(said.removeprefix(self._last))
            self._last = said
        elif self._open or not self._last.endswith((f"\n{said}", f">{said}")):  # after its thoughts
            self._open[f"whole {len(self._shown)}"] = _Passage([text], complete=True)
            self._advance()

    def end_step(self) -> None:
        """No model is running now, whether or not each one marked its last chunk."""
        for key in self._open:
            self._complete(key)
        self._advance()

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

    def _complete(self, key: str | None) -> None:
        if passage := self._open.get(key):
            passage.complete = True
            self._shown.add("".join(passage.pieces).strip())

    def _advance(self) -> None:
        for key, passage in list(self._open.items()):
            if passage.sent < len(passage.pieces):
                gap = "\n\n" if self._started and not passage.sent else ""
                self._send(gap + "".join(passage.pieces[passage.sent :]))
                passage.sent = len(passage.pieces)
            if not passage.complete:
                return
            del self._open[key]
            self._last = "".join(passage.pieces).strip()

    def _send(self, text: str) -> None:
        self._batch.append(text)
        if not self._started:
            self._started = True
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
