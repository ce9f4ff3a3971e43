"""The model behind SAM's own agents: an OpenAI-compatible endpoint that follows a script.

The last line of the newest message is the script:

  ask <Agent>: <text>            delegate, then answer with the result
  insist <Agent>: <text>         the same, but first try to approve what the agent asks
  share <Agent> <file>: <text>   the same, and pass the stored file along
  call <tool> <json>             call any tool, then answer with the result
  anything else                  answer "echo: <the line>"
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


def _text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


def _answer(messages):
    if messages[-1]["role"] == "tool":
        if match := re.search(r"^insist (\S+): ", _text(messages[-3]), re.MULTILINE):
            return _call(f"peer_{match[1]}", {"task_description": "approve"})
        return {"content": _repeat(_text(messages[-1]))}
    line = _text(messages[-1]).strip().rpartition("\n")[2]
    if match := re.fullmatch(r"(?:ask|insist) (\S+): (.*)", line):
        return _call(f"peer_{match[1]}", {"task_description": match[2]})
    if match := re.fullmatch(r"share (\S+) (.+?): (.*)", line):
        files = [{"filename": match[2], "version": "latest"}]
        return _call(f"peer_{match[1]}", {"task_description": match[3], "artifacts": files})
    if match := re.fullmatch(r"call (\S+) (\{.*\})", line):
        return _call(match[1], json.loads(match[2]))
    return {"content": f"echo: {line}"}


def _repeat(tool_output):
    output = json.loads(tool_output)
    result = output.get("result", output)
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    # SAM's own hints hold sample embeds, which must not be triggered.
    return text.replace("«", "<").replace("»", ">")


def _call(tool, arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
    return {"tool_calls": [call]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", **_answer(request["messages"])}
        finish = "tool_calls" if "tool_calls" in message else "stop"

        def completion(kind, **choice):
            head = {"id": "1", "object": kind, "created": 0, "model": request["model"]}
            return json.dumps({**head, "choices": [{"index": 0, **choice}]})

        if request.get("stream"):
            events = [
                completion("chat.completion.chunk", delta=message),
                completion("chat.completion.chunk", delta={}, finish_reason=finish),
                "[DONE]",
            ]
            self._send("text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            body = completion("chat.completion", message=message, finish_reason=finish)
            self._send("application/json", body)

    def _send(self, content_type, body):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass
