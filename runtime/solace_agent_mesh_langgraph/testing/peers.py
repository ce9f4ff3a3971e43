"""Functions that stand in for other agents."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..agent.importing import awaited
from ..engine.turn import ActiveTurn
from ..jsontext import dump, jsonable
from ..peers.call import PeerCall, Reply

Peers = Mapping[str, Callable[[str], Any]]


class FakePeers:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def listed(self) -> list[dict[str, Any]]:
        return [{"name": name, "display_name": name} for name in self._peers]

    async def send(self, call: PeerCall, turn: ActiveTurn | None) -> Reply:
        if call.target not in self._peers:
            # Not a `PeerError`, which a graph may take in its stride.
            raise LookupError(
                f"The graph has called {call.agent!r}. Give AgentClient a stand-in for it: "
                f'peers={{{call.agent!r}: lambda text: "..."}}.'
            )
        text = call.content.text or "\n".join(map(dump, call.content.data))
        given = await awaited(await asyncio.to_thread(self._peers[call.target], text))
        if not isinstance(given, Reply):
            said = (given, []) if isinstance(given, str) else ("", [jsonable(given)])
            given = Reply(call.agent, "completed", *said)
        return replace(given, agent=call.agent, task_id=call.message_id, context_id=call.context_id)

    async def withdraw(self, call: PeerCall, turn: ActiveTurn) -> None:
        """A function keeps no task."""
