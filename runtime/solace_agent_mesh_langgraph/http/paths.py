"""Several agents behind one listener, each under its name."""

from collections.abc import Mapping

from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .probes import Probes


class AgentPaths:
    def __init__(self, apps: Mapping[str, ASGIApp], probes: Probes) -> None:
        self._apps, self._probes = apps, probes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path"].removeprefix("/").partition("/")[0]
        app: ASGIApp
        if answer := await self._probes.answer(scope["path"]):
            app = Response(answer[1], answer[0], media_type=answer[2])
        elif name in self._apps:
            app, scope = self._apps[name], {**scope, "root_path": f"/{name}"}
        else:
            paths = ", ".join(f"/{each}/" for each in self._apps)
            app = PlainTextResponse(f"Not found. The agents are at {paths}\n", 404)
        await app(scope, receive, send)
