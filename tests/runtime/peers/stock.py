"""An agent on the A2A SDK's own server, with none of our code."""

import asyncio
import json
import socket
import threading
import time

import uvicorn
from a2a import types as a2a
from a2a.helpers import new_data_message, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response


class Executor(AgentExecutor):
    def __init__(self):
        self.heard, self.canceled = [], []

    async def execute(self, context, queue):
        message, text = context.message, context.get_user_input()
        self.heard.append(message)
        if text == "bare":
            await queue.enqueue_event(new_text_message("only a message"))
            return
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        await task.start_work(new_text_message("thinking..."))
        if text.startswith("ask"):
            await task.requires_input(new_text_message(f"Sure about {text}?"))
            return
        if text == "form":
            await task.requires_input(new_data_message({"seats": 2}))
            return
        if text.startswith("["):  # an answer in status updates only
            for piece in json.loads(text):
                await task.start_work(new_text_message(piece))
            await task.complete()
            return
        if text == "fail":
            await task.failed(new_text_message("out of cheese"))
            return
        if text.startswith("sleep"):
            await asyncio.sleep(float(text.split()[1]))
        said = "resumed with" if context.current_task else "heard"
        await task.add_artifact([a2a.Part(text=f"{said} ")], "answer")
        await task.add_artifact([a2a.Part(text=text)], "answer", append=True)
        if extras := [part for part in message.parts if not part.HasField("text")]:
            await task.add_artifact(extras)
        await task.complete(new_text_message("Done."))

    async def cancel(self, context, queue):
        self.canceled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


class StockAgent:
    """Keeps each POST, and answers with the statuses in `faults` before it serves any."""

    def __init__(self, version="1.0", streaming=True, binding="JSONRPC"):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.executor, self.posts, self.faults = Executor(), [], []
        self.cut_next_stream = False
        # As in a container, the card has an address at which nothing listens.
        interface = a2a.AgentInterface(
            url="http://127.0.0.1:1/rpc", protocol_binding=binding, protocol_version=version
        )
        card = a2a.AgentCard(
            name="Stock", supported_interfaces=[interface], capabilities={"streaming": streaming}
        )
        handler = DefaultRequestHandler(self.executor, InMemoryTaskStore(), card)
        routes = (
            create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=version == "0.3")
            if binding == "JSONRPC"
            else create_rest_routes(handler, None, version == "0.3", path_prefix="/rpc")
        )
        self._app = Starlette(routes=[*create_agent_card_routes(card), *routes])
        config = uvicorn.Config(
            self._front,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)

    def reset(self):
        """Forgets what an earlier test has sent or arranged."""
        self.executor.heard, self.executor.canceled, self.posts, self.faults = [], [], [], []
        self.cut_next_stream = False
        return self

    async def _front(self, scope, receive, send):
        if scope["method"] != "POST" or not scope["path"].startswith("/rpc"):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]
        self.posts.append((request.headers, await request.json()))
        if self.faults:
            await Response(status_code=self.faults.pop(0))(scope, receive, send)
            return
        cut, self.cut_next_stream, ended = self.cut_next_stream, False, False

        async def replay():
            return unread.pop() if unread else await receive()

        async def forward(event):
            nonlocal ended
            if not ended:
                ended = cut and bool(event.get("body"))
                await send(event | {"more_body": False} if ended else event)

        await self._app(scope, replay, forward)

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.run, args=[[self._listener]])
        self._thread.start()
        while not self._server.started and self._thread.is_alive():
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
