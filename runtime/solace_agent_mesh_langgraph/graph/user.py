"""Shows a graph its user, as LangGraph's Agent Server does, and guards the store for that user."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import (
    BaseStore,
    GetOp,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchOp,
)

from ..auth.user import AccessDenied, User
from ..engine.turn import ActiveTurn, active_turn
from ..errors import TaskError
from ..storage.store import AgentStore, EscapingStore, escape, map_op, unescape

if TYPE_CHECKING:
    from ..auth.handlers import AuthHandlers


def user_of(turn: ActiveTurn) -> User:
    """A turn that was taken up from storage has only what its identity holds."""
    if identity := turn.request.identity:
        return turn.channel.user or User.of(identity)
    return User({"identity": turn.request.graph_user_id, "is_authenticated": False})


def with_user(config: RunnableConfig, turn: ActiveTurn) -> RunnableConfig:
    """The user is an object, since LangGraph copies each plain value into its checkpoints."""
    if (identity := turn.request.identity) is None:
        return config
    user = user_of(turn)
    added = {
        "langgraph_auth_user": user,
        "langgraph_auth_user_id": user.identity,
        "langgraph_auth_permissions": user.permissions,
    }
    metadata = config.get("metadata", {}) | identity.metadata
    return {**config, "configurable": config["configurable"] | added, "metadata": metadata}


class GuardedStore(EscapingStore):
    """Puts each operation to the project's `@auth.on.store` handlers, which may change it."""

    def __init__(self, store: BaseStore, handlers: "AuthHandlers") -> None:
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config
        self._store, self._handlers = store, handlers
        self._loop = asyncio.get_running_loop()

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(await self._authorized(ops))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        authorizing = self._authorized(ops)
        if asyncio._get_running_loop() is not self._loop:
            allowed = asyncio.run_coroutine_threadsafe(authorizing, self._loop).result()
        else:  # a sync call in an async node, which holds up the loop that handlers need
            with ThreadPoolExecutor(1) as thread:
                allowed = thread.submit(copy_context().run, asyncio.run, authorizing).result()
        return self._store.batch(allowed)

    async def _authorized(self, ops: Iterable[Op]) -> list[Op]:
        if (turn := active_turn.get(None)) is None:
            raise RuntimeError("The store has auth handlers, so it works only inside a task.")
        try:
            return [await self._authorize(op, user_of(turn)) for op in ops]
        except AccessDenied as refusal:
            raise TaskError(f"Access to the store was denied: {refusal}") from None

    async def _authorize(self, op: Op, user: User) -> Op:
        op = map_op(op, lambda namespace: unescape(escape(namespace)))
        value: dict[str, Any] = op._asdict()
        match op:
            case GetOp() | PutOp():
                action = "get" if isinstance(op, GetOp) else "delete" if op.value is None else "put"
                await self._handlers.authorize(user, "store", action, value)
                value["namespace"] = tuple(value["namespace"])
            case SearchOp():
                value["namespace"] = op.namespace_prefix
                wanted = await self._handlers.authorize(user, "store", "search", value)
                value["namespace_prefix"] = tuple(value["namespace"] or ())
                value["filter"] = (value["filter"] or {}) | wanted or None
            case ListNamespacesOp():
                if user.identity == "*":  # in a handler's prefix, it would match every user
                    raise AccessDenied(403, "The user's id is a wildcard.")
                ends = dict(op.match_conditions or ())
                value |= {"namespace": ends.get("prefix"), "suffix": ends.get("suffix")}
                await self._handlers.authorize(user, "store", "list_namespaces", value)
                ends = {"prefix": value["namespace"], "suffix": value["suffix"]}
                paths = (MatchCondition(end, tuple(path)) for end, path in ends.items() if path)
                value["match_conditions"] = tuple(paths)
        changed = op._replace(**{name: value[name] for name in op._fields})
        return changed if isinstance(self._store, AgentStore) else map_op(changed, _without_periods)


def _without_periods(namespace: tuple[str, ...]) -> tuple[str, ...]:
    """LangGraph's own stores join labels with periods, so one user's name could reach another's."""
    if any("." in label for label in namespace):
        raise ValueError("The graph's own store cannot have a period in a namespace's label.")
    return namespace
