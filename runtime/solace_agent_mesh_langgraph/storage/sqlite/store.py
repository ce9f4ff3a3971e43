"""LangGraph's store in the embedded database. A search reads page by page, to bound its memory."""

import asyncio
import heapq
import json
import math
import operator
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import Any, NamedTuple

from langgraph.store.base import (
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)

from ..chunks import LARGEST_TEXT
from ..store import OTHER_DIMS, AgentStore, Batch, Config, Namespace
from .database import SqliteDatabase

_PAGE_ITEMS, _PAGE_BYTES = 500, 1_000_000
_LIVE = "coalesce(expires_at > :now, true)"
_ITEMS = f"""SELECT prefix, key, created_at, updated_at, expires_at, fields, vectors, value
    FROM items WHERE {_LIVE}"""
_THIS = "prefix = :prefix AND key = :key"
_PUT = """INSERT INTO items
    VALUES (:prefix, :key, :now, :now, :ttl, :now + 60 * :ttl, :fields, :vectors, :value)
    ON CONFLICT (prefix, key) DO UPDATE SET updated_at = :now, ttl_minutes = :ttl,
    expires_at = :now + 60 * :ttl, fields = :fields, vectors = :vectors, value = :value"""
_RENEW = (
    f"UPDATE items SET expires_at = :now + 60 * ttl_minutes WHERE {_THIS} AND expires_at > :now"
)
_SWEEP = "DELETE FROM items WHERE rowid IN (SELECT rowid FROM items WHERE expires_at < ? LIMIT 500)"
_COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
# Not the loop's default executor, all of whose threads may be sync nodes that wait for the store.
_THREADS = ThreadPoolExecutor(8, "store")


class _ItemRow(NamedTuple):
    prefix: str
    key: str
    created_at: float
    updated_at: float
    expires_at: float | None
    fields: str
    vectors: bytes
    value: str

    def as_item(self) -> dict[str, Any]:
        return {
            "namespace": namespace_of(self.prefix),
            "key": self.key,
            "value": json.loads(self.value),
            "created_at": datetime.fromtimestamp(self.created_at, UTC),
            "updated_at": datetime.fromtimestamp(self.updated_at, UTC),
        }


class SqliteStore(AgentStore):
    def __init__(self, config: Config, database: Callable[[], SqliteDatabase]) -> None:
        super().__init__(config)
        self._database = database

    async def sweep(self) -> None:
        """Removes expired items, which no read finds any more."""
        expired = "SELECT 1 FROM items WHERE expires_at < ? LIMIT 1"
        while await self._database().fetch(expired, time.time()):
            await self._database().execute(_SWEEP, time.time())

    async def _aapply(self, batch: Batch) -> list[Result]:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, self._apply, batch)

    def _apply(self, batch: Batch) -> list[Result]:
        # As in LangGraph's stores, a batch's reads do not see its writes.
        results = [self._read(op, batch) for op in batch.ops]
        changes = [self._change(op, batch) for op in batch.ops if isinstance(op, PutOp)]
        size = sum(len(values.get("value", "")) for _, values in changes)

        def write(db: Connection) -> None:
            if size > LARGEST_TEXT:
                self._database().require_room(size)
            for statement, values in changes:
                db.execute(statement, values)

        if changes:
            self._database().wait_for(write, writes=True)
        return results

    def _change(self, op: PutOp, batch: Batch) -> tuple[str, dict[str, Any]]:
        if op.value is None:
            return f"DELETE FROM items WHERE {_THIS}", _address(op.namespace, op.key)
        texts = self.indexed_texts(op)
        numbers = (number for vector in batch.embed(texts.values()) for number in vector)
        return _PUT, _address(op.namespace, op.key) | {
            "ttl": op.ttl,
            "fields": json.dumps(list(texts)),
            "vectors": array("f", numbers).tobytes(),
            "value": json.dumps(op.value),
        }

    def _read(self, op: Op, batch: Batch) -> Result:
        match op:
            case GetOp():
                [row] = self._get([(prefix_of(op.namespace), op.key)], op.refresh_ttl)
                return Item(**row.as_item()) if row else None
            case SearchOp():
                return self._search(op, batch.vectors.get(op.query or ""))
            case ListNamespacesOp():
                return self._namespaces(op)
        return None

    def _get(self, names: list[tuple[str, str]], renews: bool) -> list[_ItemRow | None]:
        addresses = [{"prefix": prefix, "key": key, "now": time.time()} for prefix, key in names]
        pages = (self._page(f"{_ITEMS} AND {_THIS}", address) for address in addresses)
        rows = [_ItemRow(*page[0]) if page else None for page in pages]
        if renews and any(row and row.expires_at for row in rows):
            self._database().wait_for(
                lambda db: db.executemany(_RENEW, addresses).rowcount, writes=True
            )
        return rows

    def _search(self, op: SearchOp, query: list[float] | None) -> list[SearchItem]:
        """The best match first, and with no query the latest change."""

        def ranks() -> Iterator[tuple[float, float, str, str]]:
            for row in self._items_under(prefix_of(op.namespace_prefix)):
                if not op.filter or _matches(json.loads(row.value), op.filter):
                    score = self._score(row, query) if query else -math.inf
                    yield score, row.updated_at, row.prefix, row.key

        best = heapq.nlargest(op.offset + op.limit, ranks())[op.offset :]
        rows = self._get([(prefix, key) for *_, prefix, key in best], op.refresh_ttl)
        return [
            SearchItem(**row.as_item(), score=score if score > -math.inf else None)
            for (score, *_), row in zip(best, rows, strict=True)
            if row
        ]

    def _score(self, row: _ItemRow, query: list[float]) -> float:
        """The cosine between the query and the nearest of the item's vectors."""
        vectors = vectors_in(row.vectors, row.fields).values()
        if any(len(vector) != len(query) for vector in vectors):
            raise ValueError(OTHER_DIMS)
        length = math.hypot(*query)
        cosines = (
            sum(map(operator.mul, vector, query)) / (math.hypot(*vector) * length or 1)
            for vector in vectors
        )
        return max(cosines, default=-math.inf)

    def _namespaces(self, op: ListNamespacesOp) -> list[Namespace]:
        statement = (
            f"SELECT DISTINCT prefix FROM items WHERE {_LIVE} AND prefix > :after ORDER BY 1"
        )
        found: dict[Namespace, None] = {}  # in order, and those with one beginning come together
        after = ""
        while len(found) < op.offset + op.limit and (
            page := self._page(statement, {"now": time.time(), "after": after})
        ):
            for (after,) in page:
                namespace = namespace_of(after)
                if all(_fits(namespace, condition) for condition in op.match_conditions or ()):
                    found[namespace[: op.max_depth]] = None
        return list(found)[op.offset : op.offset + op.limit]

    def _items_under(self, prefix: str) -> Iterator[_ItemRow]:
        """A slash sorts just after the period with which a prefix ends."""
        end = "AND prefix < :end" if prefix else ""
        place = {"now": time.time(), "prefix": prefix, "key": "", "end": prefix[:-1] + "/"}
        beyond = ">="
        while page := self._page(
            f"{_ITEMS} AND (prefix, key) {beyond} (:prefix, :key) {end} ORDER BY prefix, key", place
        ):
            yield from map(_ItemRow._make, page)
            beyond, place["prefix"], place["key"] = ">", page[-1][0], page[-1][1]

    def _page(self, statement: str, values: dict[str, Any]) -> list[Any]:
        def read(db: Connection) -> list[Any]:
            rows, size = [], 0
            for row in db.execute(statement, values):
                rows.append(row)
                size += sum(len(each) for each in row if isinstance(each, str | bytes))
                if len(rows) >= _PAGE_ITEMS or size >= _PAGE_BYTES:
                    break
            return rows

        return self._database().wait_for(read)


def prefix_of(namespace: Namespace) -> str:
    return "".join(f"{label}." for label in namespace)


def namespace_of(prefix: str) -> Namespace:
    return tuple(prefix.split(".")[:-1])


def vectors_in(packed: bytes, fields: str) -> dict[str, "array[float]"]:
    """An item's vectors, by the names in its column `fields`."""
    numbers, names = array("f", packed), json.loads(fields)
    size = len(numbers) // (len(names) or 1)
    return {name: numbers[n * size : (n + 1) * size] for n, name in enumerate(names)}


def _address(namespace: Namespace, key: str) -> dict[str, Any]:
    return {"prefix": prefix_of(namespace), "key": key, "now": time.time()}


def _fits(namespace: Namespace, condition: MatchCondition) -> bool:
    end, path = condition
    labels = namespace[: len(path)] if end == "prefix" else namespace[len(namespace) - len(path) :]
    return len(path) <= len(namespace) and all(
        wanted in ("*", label) for wanted, label in zip(path, labels, strict=True)
    )


def _matches(value: Any, wanted: Any) -> bool:
    """A filter names the keys that an object must have, with their values or comparisons."""
    if not isinstance(wanted, dict):
        return bool(value == wanted)
    if any(name.startswith("$") for name in wanted):
        return all(_compares(value, name, operand) for name, operand in wanted.items())
    return isinstance(value, dict) and all(_matches(value.get(k), v) for k, v in wanted.items())


def _compares(value: Any, name: str, operand: Any) -> bool:
    if name in ("$eq", "$ne"):
        return bool(value == operand) == (name == "$eq")
    if name not in _COMPARISONS:
        raise ValueError(f"A filter has no operator {name}. Use $eq, $ne, $gt, $gte, $lt or $lte.")
    for kind in (float, str):  # as numbers if both are, and else as text, such as dates
        try:
            return value is not None and bool(_COMPARISONS[name](kind(value), kind(operand)))
        except (TypeError, ValueError):
            continue
    return False
