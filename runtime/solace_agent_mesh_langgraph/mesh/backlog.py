"""Lets a cancel overtake the requests that wait on the queue.

SAM sends cancels to the topic of requests, so on the queue they wait their turn. Each replica also
takes a direct copy of that topic, and acts on the cancels in it at once.
"""

import contextlib
from collections import deque
from typing import TYPE_CHECKING

from ..protocol.jsonrpc import RpcError, is_id, read_call
from .context import MeshContext
from .inbound import read_request, requester_of, task_ids
from .reply import MeshChannel
from .solace import Message

if TYPE_CHECKING:
    from .trust import Verifier

# A queued request beyond these bounds ends as canceled when it reaches the head of the queue.
REMEMBERED_REQUESTS = 1000
SMALL_BYTES = 8192


class Backlog:
    def __init__(self, mesh: MeshContext, verifier: "Verifier | None") -> None:
        self._mesh, self._service, self._verifier = mesh, mesh.service, verifier
        self._queued: deque[Message] = deque(maxlen=REMEMBERED_REQUESTS)

    def wants(self, payload: bytes) -> bool:
        """Runs on the client's thread, for every request to the agent."""
        return len(payload) <= SMALL_BYTES and (b"cancel" in payload or self._service.full)

    def on_copy(self, message: Message) -> None:
        with contextlib.suppress(RpcError):  # the queue's copy gets the error
            call = read_call(message.payload, SMALL_BYTES)
            if call.method == "tasks/cancel" and is_id(call.params.get("id")):
                if self._verifier:
                    self._verifier.check_cancel(message)
                self._mesh.background.start(self._cancel(str(call.params["id"]), message))
            elif call.method.startswith("message/"):
                self._queued.append(message)

    async def _cancel(self, named: str, cancel: Message) -> None:
        requester = requester_of(cancel.properties)
        for task_id in task_ids(named):
            if await self._service.cancel(task_id, requester, may_be_queued=True):
                return
        needle = named.encode(errors="replace")
        for message in [each for each in self._queued if needle in each.payload]:
            with contextlib.suppress(RpcError):
                call = read_call(message.payload, SMALL_BYTES)
                identity = self._verifier.identify(call, message) if self._verifier else None
                if self._verifier and not identity:  # nothing is stored in a forged name
                    continue
                request = read_request(call, message, self._mesh.topics, identity)
                if request.task_id in task_ids(named):
                    channel = MeshChannel(self._mesh, request, message)
                    await self._service.cancel_queued(request, channel, requester)
