"""LangChain's real clients, on a loopback server that answers in each provider's own form."""

import json
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_openai import ChatOpenAI


@dataclass
class Reply:
    text: str = ""
    stop: str = "done"  # or "cut", or "filtered"
    call: str | None = None  # the JSON of a call of the tool `send`


@dataclass
class Refusal:
    status: int
    message: str


class Provider(ThreadingHTTPServer):
    """`script` makes a `Reply`, a `Refusal` or a whole body from the body of each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.script = lambda body: Reply("fine")
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def client(self, api, **options):
        login = {"api_key": "sk-hunter2", "base_url": self.url, "max_retries": 0, **options}
        if api == "anthropic":
            return ChatAnthropic(model="claude", **login)
        if api == "bedrock":
            keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "x-1"}
            return ChatBedrockConverse(
                model="anthropic.claude",
                endpoint_url=self.url,
                disable_streaming=True,
                max_retries=0,
                **keys,
            )
        whole = {"use_responses_api": True, "disable_streaming": True} if api == "responses" else {}
        return ChatOpenAI(model="gpt", stream_usage=True, **login, **whole)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        answer, status = self.server.script(body), 200
        if isinstance(answer, Refusal):
            said = {"message": answer.message}
            answer, status = {"error": said | {"type": "error"}, **said}, answer.status
        elif isinstance(answer, Reply):
            answer = _FORMS[self.path.rpartition("/")[2]](answer, body.get("stream"))
        is_stream = isinstance(answer, list)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        for each in answer if is_stream else ():
            name = f"event: {each['type']}\n" if "type" in each else ""
            self.wfile.write(f"{name}data: {json.dumps(each)}\n\n".encode())
        self.wfile.write(b"" if is_stream else json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


def _id():
    return uuid.uuid4().hex


def _chat(reply, streams):
    stop = {"done": "stop", "cut": "length", "filtered": "content_filter"}[reply.stop]
    message = {"role": "assistant", "content": reply.text}
    if reply.call:
        function = {"name": "send", "arguments": reply.call}
        message["tool_calls"] = [{"index": 0, "id": "c", "type": "function", "function": function}]
    head = {
        "model": "gpt",
        "usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10},
    }
    if not streams:
        return head | {"choices": [{"index": 0, "message": message, "finish_reason": stop}]}
    last = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}]}
    return [{"choices": [{"index": 0, "delta": message}]}, last]


def _responses(reply, streams):
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    output = [response_message(text)] if reply.text else []
    if reply.call:
        output.append({"type": "function_call", "call_id": "c", "name": "send"})
        output[-1]["arguments"] = reply.call
    reason = {"done": None, "cut": "max_output_tokens", "filtered": "content_filter"}[reply.stop]
    broken = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {}
    return response(*output) | broken


def response(*output):
    return {
        "id": _id(),
        "object": "response",
        "model": "gpt",
        "status": "completed",
        "output": output,
    }


def response_message(part, **more):
    return {"type": "message", "id": _id(), "role": "assistant", "content": [part], **more}


def _messages(reply, streams):
    stop = {"done": "end_turn", "cut": "max_tokens", "filtered": "refusal"}[reply.stop]
    blocks = [{"type": "text", "text": reply.text}] if reply.text else []
    blocks += [{"type": "tool_use", "id": "c", "name": "send", "input": {}}] if reply.call else []
    return anthropic_message(blocks, stop, streams, reply.call)


def anthropic_message(blocks, stop, streams, arguments="{}"):
    usage = {"input_tokens": 7, "output_tokens": 3}
    head = {"id": _id(), "type": "message", "role": "assistant", "model": "claude", "usage": usage}
    if not streams:
        return head | {"content": blocks, "stop_reason": stop}
    events = [{"type": "message_start", "message": head | {"content": []}}]
    for index, block in enumerate(blocks):
        if is_text := block["type"] == "text":
            cited = [{"type": "citations_delta", "citation": c} for c in block.get("citations", ())]
            deltas = [*cited, *({"type": "text_delta", "text": each} for each in block["text"])]
        else:
            deltas = [{"type": "input_json_delta", "partial_json": arguments}]
        first = {"type": "text", "text": ""} if is_text else block
        events.append({"type": "content_block_start", "index": index, "content_block": first})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}]


def _converse(reply, streams):
    stop = {"done": "end_turn", "cut": "max_tokens", "filtered": "guardrail_intervened"}[reply.stop]
    content = [{"text": reply.text}] if reply.text else []
    content += [{"toolUse": {"toolUseId": "c", "name": "send", "input": {}}}] if reply.call else []
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stop,
        "usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10},
        "metrics": {"latencyMs": 1},
    }


_FORMS = {
    "completions": _chat,
    "responses": _responses,
    "messages": _messages,
    "converse": _converse,
}
