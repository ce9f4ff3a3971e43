"""Lets a store's namespace hold periods. LangGraph refuses them, and e-mail addresses have them."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    SearchOp,
)

F = TypeVar("F", bound=Callable[..., Any])
Namespace = tuple[str, ...]


class Escaped(Namespace):
    """So that nothing is escaped twice."""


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
