"""What the sender of one HTTP request may do, according to the project's `@auth.on` handlers.

Every user has tasks of their own whatever the handlers say, so those can only allow less. To them
a conversation is a thread, and a message is a run.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

from ..auth.user import AccessDenied, User
from ..engine.service import TaskService
from ..jsontext import jsonable
from ..protocol.methods import ListTasks
from ..tasks import Identity, Request

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers

Action = Literal["read", "update"]


@dataclass(frozen=True)
class Access:
    user_id: str  # whose tasks these are
    identity: Identity | None = None
    user: User | None = None
    handlers: "AuthHandlers | None" = None

    async def allows(self, action: Action, task: Request) -> bool:
        """False if the task should seem not to exist. Raises `AccessDenied`, as the others do."""
        ids = {"thread_id": _uuid(task.context_id), "run_id": _uuid(task.task_id)}
        passes = await self._filter(action, {**ids, "metadata": {}})
        return passes(_metadata(task))

    async def listing(self, asked: ListTasks) -> Callable[[Request], bool]:
        """Gives the test of whether a task is listed."""
        value = {"metadata": {}, "values": {}, "limit": asked.page_size, "offset": asked.offset}
        passes = await self._filter("search", value | {"thread_id": _uuid(asked.context_id)})
        return lambda task: passes(_metadata(task))

    async def admit(self, request: Request, service: TaskService) -> Request:
        """Gives the request with its sender's identity, and the metadata that handlers add."""
        if not (self.identity and self.handlers and self.handlers.guards_threads):
            return replace(request, identity=self.identity)
        thread_id, where = _uuid(request.context_id), {"context_id": request.context_id}
        earlier, _ = await service.list_tasks(request.origin, self.user_id, limit=1, **where)
        thread: dict[str, Any] = {"thread_id": thread_id, "metadata": {}, "if_exists": "do_nothing"}
        if earlier:
            thread["metadata"] = _metadata(earlier[0].request)
        else:
            await self._filter("create", thread)
        kwargs = {
            "input": {"messages": [{"role": "user", "content": request.content.text}]},
            "config": {"configurable": {}, "metadata": {}},
            "context": {},
        }
        run: dict[str, Any] = {
            "thread_id": thread_id,
            "run_id": _uuid(request.task_id),
            "assistant_id": None,
            "status": "pending",
            "multitask_strategy": "enqueue",
            "metadata": {},
            "kwargs": copy.deepcopy(kwargs),
        }
        passes = await self._filter("create_run", run)
        if run["kwargs"] != kwargs:  # which may be meant to restrict the run
            raise NotImplementedError(
                'An auth handler changed value["kwargs"], which has no effect here. Have the graph '
                'read value["metadata"] or langgraph_auth_user instead.'
            )
        metadata = jsonable(thread["metadata"] | run["metadata"])
        if not passes(thread["metadata"] if earlier else metadata):
            raise AccessDenied(403, "Forbidden")
        return replace(request, identity=replace(self.identity, metadata=metadata))

    async def _filter(self, action: str, value: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
        if not (self.handlers and self.user):
            return lambda _: True
        from ..auth.handlers import matches

        wanted = jsonable(await self.handlers.authorize(self.user, "threads", action, value))
        return lambda metadata: matches(metadata, wanted)


def _metadata(task: Request) -> dict[str, Any]:
    return task.identity.metadata if task.identity else {}


def _uuid(name: str | None) -> UUID | str | None:
    """LangGraph's ids are UUIDs, and A2A's can be any text."""
    try:
        return UUID(name) if name and str(UUID(name)) == name else name
    except ValueError:
        return name
