"""All the settings of a running agent, checked together."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ..errors import SetupError
from .agent import ContextSettings
from .broker import broker_properties_from_env
from .http import HttpSettings
from .serving import AuthSettings, EngineSettings, MeshSettings, PeerSettings, ProcessSettings
from .storage import FileSettings, StorageSettings


@dataclass(frozen=True)
class Config:
    process: ProcessSettings
    engine: EngineSettings
    storage: StorageSettings
    mesh: MeshSettings
    files: FileSettings
    peers: PeerSettings
    http: HttpSettings
    context: ContextSettings
    auth: AuthSettings
    broker: dict[str, Any] = field(repr=False)  # the Solace client's properties

    @classmethod
    def from_env(
        cls, environ: Mapping[str, str] = os.environ, /, *, has_own_auth: bool = False, **given: Any
    ) -> Self:
        """A group that is `given` is not read. Raises one `SetupError` for all bad variables.

        A project that `has_own_auth` checks its HTTP callers itself.
        """

        def serves(transport: str) -> bool:
            return transport in given.get("process", ProcessSettings.model_construct()).transports

        def read_http(environ: Mapping[str, str]) -> HttpSettings:
            http = HttpSettings.from_env(environ)
            if serves("http") and not has_own_auth:
                http.check_exposure()
            return http

        readers: dict[str, Callable[[Mapping[str, str]], Any]] = {
            "process": ProcessSettings.from_env,
            "engine": EngineSettings.from_env,
            "storage": StorageSettings.from_env,
            "mesh": MeshSettings.from_env,
            "files": FileSettings.from_env,
            "peers": PeerSettings.from_env,
            "auth": AuthSettings.from_env,
            "http": read_http,
            "context": ContextSettings.from_env,
            "broker": lambda _: broker_properties_from_env() if serves("solace") else {},
        }
        problems: list[str] = []
        for name in [name for name in readers if name not in given]:
            try:
                given[name] = readers[name](environ)
            except SetupError as error:
                problems += error.problems
        if problems:
            raise SetupError(*problems)
        return cls(**given)
