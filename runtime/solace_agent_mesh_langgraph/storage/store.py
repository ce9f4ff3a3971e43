"""LangGraph's long-term store: what is the same in both storages.

Texts are embedded before a backend is called, so that no lock or connection waits for a model.
"""

import asyncio
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

from langchain_core.embeddings import Embeddings
from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    get_text_at_path,
)
from pydantic_core import to_jsonable_python

F = TypeVar("F", bound=Callable[..., Any])
Namespace = tuple[str, ...]


class Escaped(Namespace):
    """Marks a namespace as escaped, so that it is not escaped twice."""


def escape(namespace: Iterable[Any]) -> Escaped:
    if isinstance(namespace, Escaped):
        return namespace
    return Escaped(
        label.replace("~", "~0").replace(".", "~1") if isinstance(label, str) else label
        for label in namespace
    )


def unescape(namespace: Namespace) -> Namespace:
    return tuple(label.replace("~1", ".").replace("~0", "~") for label in namespace)


def _escaping(method: F) -> F:
    """Escapes the namespaces among the arguments of a `BaseStore` method, before it checks them."""

    @wraps(method)
    def call(store: Any, *args: Any, **options: Any) -> Any:
        for name in ("namespace", "prefix", "suffix"):
            if options.get(name):
                options[name] = escape(options[name])
        return method(store, *map(escape, args[:1]), *args[1:], **options)

    return cast(F, call)


class EscapingStore(BaseStore):
    """Lets a namespace hold periods. LangGraph refuses them, and e-mail addresses have them."""

    get, aget = _escaping(BaseStore.get), _escaping(BaseStore.aget)
    put, aput = _escaping(BaseStore.put), _escaping(BaseStore.aput)
    search, asearch = _escaping(BaseStore.search), _escaping(BaseStore.asearch)
    delete, adelete = _escaping(BaseStore.delete), _escaping(BaseStore.adelete)
    list_namespaces = _escaping(BaseStore.list_namespaces)
    alist_namespaces = _escaping(BaseStore.alist_namespaces)


def map_op(op: Op, change: Callable[[Namespace], Namespace]) -> Op:
    match op:
        case GetOp() | PutOp():
            return op._replace(namespace=change(op.namespace))
        case SearchOp():
            return op._replace(namespace_prefix=change(op.namespace_prefix))
        case ListNamespacesOp():
            paths = (MatchCondition(end, change(path)) for end, path in op.match_conditions or ())
            return op._replace(match_conditions=tuple(paths))


def map_result(result: Any, change: Callable[[Namespace], Namespace]) -> Any:
    if isinstance(result, list):
        return [map_result(each, change) for each in result]
    if isinstance(result, Item):
        result.namespace = change(result.namespace)
    return change(result) if isinstance(result, tuple) else result


Config = Mapping[str, Any]  # "store" in langgraph.json, with a file's `embed` imported
# Graphs also store bare text and lists, which LangGraph's Postgres store cannot read back.
_BARE = "__value__"
OTHER_DIMS = (
    "The store holds vectors of another size than its index makes. "
    "After a change of model, put the items again."
)


@dataclass
class Batch:
    """Operations, and the vector of each text that they store or search for."""

    ops: list[Op]
    vectors: dict[str, list[float]] = field(default_factory=dict)

    def embed(self, texts: Iterable[str]) -> list[list[float]]:
        return [self.vectors[text] for text in texts]


class AgentStore(EscapingStore):
    """Sync and async calls both work, from any thread or event loop."""

    supports_ttl = True

    def __init__(self, config: Config) -> None:
        self.index_config: dict[str, Any] | None = config.get("index")
        self.ttl_config = cast(TTLConfig | None, config.get("ttl"))
        self.before_write: Callable[[], None] = lambda: None  # may raise, to refuse the write
        self._loop = asyncio.get_running_loop()

    @abstractmethod
    def _apply(self, batch: Batch) -> list[Result]: ...

    @abstractmethod
    async def _aapply(self, batch: Batch) -> list[Result]: ...

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        batch = Batch([_as_json(map_op(op, escape)) for op in ops])
        texts, queries = self._to_embed(batch)
        if texts or queries:
            if self._embeds_async and not _runs(self._loop):
                asyncio.run_coroutine_threadsafe(self._aembed(batch), self._loop).result()
            else:
                vectors = self.embeddings.embed_documents(texts) if texts else []
                vectors = [*vectors, *map(self.embeddings.embed_query, queries)]
                self._keep(batch, texts + queries, vectors)
        self._check(batch)
        return [_unwrapped(map_result(result, unescape)) for result in self._apply(batch)]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        batch = Batch([_as_json(map_op(op, escape)) for op in ops])
        await self._aembed(batch)
        self._check(batch)
        return [_unwrapped(map_result(result, unescape)) for result in await self._aapply(batch)]

    @cached_property
    def embeddings(self) -> Embeddings:
        """Made on first use, since a provider's package is slow to import."""
        return ensure_embeddings((self.index_config or {}).get("embed"))

    def indexed_texts(self, op: PutOp) -> dict[str, str]:
        """The texts to embed, by the names that LangGraph's Postgres store gives their vectors."""
        if not self.index_config or op.value is None or op.index is False:
            return {}
        paths = (self.index_config.get("fields") or ["$"]) if op.index is None else op.index
        found = {path: get_text_at_path(op.value, path) for path in paths}
        return {
            f"{path}.{n}" if texts[1:] else path: text
            for path, texts in found.items()
            for n, text in enumerate(texts)
        }

    @property
    def _embeds_async(self) -> bool:
        return inspect.iscoroutinefunction((self.index_config or {}).get("embed"))

    def _check(self, batch: Batch) -> None:
        """Refuses the writes of a stopped task. It runs after embedding, which can take long."""
        if any(isinstance(op, PutOp) for op in batch.ops):
            self.before_write()

    async def _aembed(self, batch: Batch) -> None:
        texts, queries = self._to_embed(batch)
        if texts or queries:
            model = vars(self).get("embeddings") or await asyncio.to_thread(lambda: self.embeddings)
            vectors = await model.aembed_documents(texts) if texts else []
            vectors = [*vectors, *[await model.aembed_query(query) for query in queries]]
            self._keep(batch, texts + queries, vectors)

    def _to_embed(self, batch: Batch) -> tuple[list[str], list[str]]:
        puts = (op for op in batch.ops if isinstance(op, PutOp))
        texts = {text for op in puts for text in self.indexed_texts(op).values()}
        queries = {op.query for op in batch.ops if isinstance(op, SearchOp) and op.query}
        return list(texts), list(queries) if self.index_config else []

    def _keep(self, batch: Batch, texts: list[str], vectors: list[list[float]]) -> None:
        dims = (self.index_config or {}).get("dims")
        for text, vector in zip(texts, vectors, strict=True):
            if dims and len(vector) != dims:
                raise ValueError(
                    f"langgraph.json has store.index.dims {dims}, but its `embed` gave a vector "
                    f"of {len(vector)} numbers. Make them agree."
                )
            batch.vectors[text] = list(map(float, vector))


def _as_json(op: Op) -> Op:
    """Postgres keeps JSON, so SQLite does too. Models, dates and the like are converted."""
    if isinstance(op, PutOp) and op.value is not None:
        value = dict(op.value) if isinstance(op.value, Mapping) else {_BARE: op.value}
        return op._replace(value=to_jsonable_python(value, inf_nan_mode="null"))
    return op


def _unwrapped(result: Any) -> Any:
    for item in result if isinstance(result, list) else [result]:
        if isinstance(item, Item) and item.value.keys() == {_BARE}:
            item.value = item.value[_BARE]
    return result


def _runs(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
