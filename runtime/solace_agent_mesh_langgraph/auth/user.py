"""A user as LangGraph's `Auth` handlers and graphs know one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from ..tasks import Identity


class User(Mapping[str, Any]):
    """Fields are items and attributes. They may hold tokens, so a user is never stored or shown."""

    def __init__(self, fields: Mapping[str, Any], source: object = None) -> None:
        """`source` is the project's own object for the user, whose attributes it then has too."""
        defaults = {"display_name": fields["identity"], "is_authenticated": True, "permissions": []}
        self._fields, self._source = defaults | dict(fields), source

    @classmethod
    def of(cls, identity: Identity) -> Self:
        known = {"display_name": identity.name, "email": identity.email, "roles": identity.roles}
        fields = {"identity": identity.user_id, "permissions": list(identity.scopes)}
        return cls(fields | {name: value for name, value in known.items() if value})

    @property
    def identity(self) -> str:
        return str(self["identity"])

    @property
    def display_name(self) -> str:
        return str(self["display_name"] or self.identity)

    @property
    def is_authenticated(self) -> bool:
        return bool(self["is_authenticated"])

    @property
    def permissions(self) -> Sequence[str]:
        return list(self["permissions"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._fields:
            return self._fields[name]
        if self._source is None:
            raise AttributeError(f"The user has no field {name!r}.")
        return getattr(self._source, name)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"


class AccessDenied(Exception):
    """A refusal, as HTTP would put it. The text is safe to show to the caller."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, dict(headers or {})
