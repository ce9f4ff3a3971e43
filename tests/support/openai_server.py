"""An OpenAI-compatible chat server on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def echo(body):
    return f"You said: {body['messages'][-1]['content']}"


class OpenAIServer:
    """`with OpenAIServer(reply) as server:` serves `server.base_url`.

    `reply` is the answer's text, or a function of the request's body that returns the text or a
    list of `(tool name, arguments)` calls. `requests` holds each body and `keys` each API key.
    A token is a word.
    """

    def __init__(self, reply=echo):
        self.reply = reply
        self.requests = []
        self.keys = []

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.base_url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if self.path != "/v1/chat/completions":
            self.send_error(404)
            return
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        owner.requests.append(body)
        owner.keys.append(self.headers.get("Authorization", "").removeprefix("Bearer "))
        reply = owner.reply(body) if callable(owner.reply) else owner.reply
        if isinstance(reply, str):
            message, finish = {"content": reply}, "stop"
            deltas = [{"content": word} for word in re.findall(r"\s*\S+|\s+", reply)]
        else:
            calls = [_call(len(owner.requests), index, *call) for index, call in enumerate(reply)]
            message, finish = {"content": None, "tool_calls": calls}, "tool_calls"
            deltas = [{"tool_calls": [call]} for call in calls]
        read = sum(len(str(item.get("content")).split()) for item in body["messages"])
        usage = {
            "prompt_tokens": read,
            "completion_tokens": len(deltas),
            "total_tokens": read + len(deltas),
        }
        head = {"id": f"chatcmpl-{id(self)}-{len(owner.requests)}", "model": body["model"]}
        if body.get("stream"):
            wants_usage = body.get("stream_options", {}).get("include_usage")
            self._stream(head, deltas, finish, usage if wants_usage else None)
            return
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        self._begin("application/json")
        answer = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        self.wfile.write(json.dumps(answer).encode())

    def _stream(self, head, deltas, finish, usage):
        choices = [{"delta": delta} for delta in [{"role": "assistant"}, *deltas]]
        choices.append({"delta": {}, "finish_reason": finish})
        chunks = [{"choices": [{"index": 0, **choice}]} for choice in choices]
        chunks += [{"choices": [], "usage": usage}] if usage else []
        self._begin("text/event-stream")
        for chunk in chunks:
            data = json.dumps({**head, "object": "chat.completion.chunk", **chunk})
            self.wfile.write(f"data: {data}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, content_type):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def _call(request, index, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "index": index,
        "id": f"call_{request}_{index}",
        "type": "function",
        "function": function,
    }
