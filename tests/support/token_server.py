"""An OAuth2 token endpoint on loopback, which records the forms that it is sent."""

import json
import threading
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


class TokenServer(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            if basic := self.headers["Authorization"]:
                form["basic"] = b64decode(basic.removeprefix("Basic ")).decode()
            status, answer = self.server.status, json.dumps(self.server.answer)
            self.server.requests.append(form)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer.encode())

        def log_message(self, *_):
            pass

    def __init__(self, token):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.status, self.answer = 200, {"access_token": token, "expires_in": 3600}
        self.requests = []


@contextmanager
def token_server(token):
    with TokenServer(token) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
