"""Gets a cancel to its task ahead of the backlog.

SAM sends cancels to the topic of requests, so on the queue they wait their turn. Each replica also
takes a direct copy of that topic, and acts on the cancels in it at once.
"""

import contextlib
from collections import OrderedDict, deque
from typing import Any

from ..engine.runner import stopped
from ..tasks import Request
from . import rpc
from .inbound import ORIGIN, read_request
from .reply import Link, Reply
from .solace import Message
from .topics import Topics

SUBTASK_PREFIX = "a2a_subtask_"  # SAM 1.28 leaves it off when it cancels after a timeout
REMEMBERED_CANCELS = 10_000
# A queued request beyond these bounds ends as canceled when it reaches the head of the queue.
REMEMBERED_REQUESTS = 1000
SMALL_BYTES = 8192


def may_touch(properties: dict[str, Any], request: Request) -> bool:
    """Agents and workflows cancel without naming a user."""
    user = str(properties.get("userId") or request.user_id)
    return request.origin == ORIGIN and user == request.user_id


class Cancels:
    def __init__(self, link: Link, topics: Topics) -> None:
        self._link, self._engine, self._topics = link, link.engine, topics
        self._unmatched: OrderedDict[str, Any] = OrderedDict()  # task id -> who canceled
        self._queued: deque[Message] = deque(maxlen=REMEMBERED_REQUESTS)

    def wants(self, payload: bytes) -> bool:
        """Runs on the client's thread, for every request to the agent."""
        return len(payload) <= SMALL_BYTES and (b"cancel" in payload or self._engine.full)

    def on_copy(self, message: Message) -> None:
        with contextlib.suppress(rpc.RpcError):  # the queue's copy gets the error
            call = rpc.read_call(message.payload, SMALL_BYTES)
            if call and call.method == "tasks/cancel" and rpc.is_id(call.params.get("id")):
                self._link.spawn(self._cancel_early(str(call.params["id"]), message))
            elif call and call.method.startswith("message/"):
                self._queued.append(message)

    def came_first(self, request: Request) -> bool:
        """Whether this request was canceled before it left the queue."""
        key = request.task_id.removeprefix(SUBTASK_PREFIX)
        return key in self._unmatched and may_touch({"userId": self._unmatched.pop(key)}, request)

    async def cancel(self, task_id: str, message: Message) -> bool:
        def allowed(request: Request) -> bool:
            return may_touch(message.properties, request)

        names = _names(task_id)
        if any(self._engine.interrupt(name, allowed) for name in names):
            return True
        return any([await self._engine.cancel(name, allowed) for name in names])

    async def _cancel_early(self, task_id: str, message: Message) -> None:
        names = _names(task_id)
        if not any(map(self._engine.runs, names)):
            self._unmatched[names[-1].removeprefix(SUBTASK_PREFIX)] = message.properties.get(
                "userId"
            )
            if len(self._unmatched) > REMEMBERED_CANCELS:
                self._unmatched.popitem(last=False)
        if not await self.cancel(task_id, message):
            self._end_queued(names, message)

    def _end_queued(self, names: list[str], cancel: Message) -> None:
        needle = names[0].encode(errors="replace")
        for message in [each for each in self._queued if needle in each.payload]:
            with contextlib.suppress(rpc.RpcError):
                call = rpc.read_call(message.payload, SMALL_BYTES)
                request = call and read_request(call, message, self._topics)
                if not request or request.task_id not in names or not request.route["reply_topic"]:
                    continue
                self._queued.remove(message)
                if may_touch(cancel.properties, request):
                    self._link.spawn(self._settle(request, message))

    async def _settle(self, request: Request, message: Message) -> None:
        """Every replica tries; storage lets one of them tell the caller."""
        outcome = stopped("canceled")
        if await self._engine.store.settle(request, outcome):
            await Reply(self._link, request, message.properties).deliver(outcome, repeated=False)


def _names(task_id: str) -> list[str]:
    return [task_id] if task_id.startswith(SUBTASK_PREFIX) else [task_id, SUBTASK_PREFIX + task_id]
