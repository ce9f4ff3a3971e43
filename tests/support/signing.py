"""Signers of tokens: a SAM gateway with trust on, and an OIDC provider on loopback."""

import asyncio
import base64
import hmac
import json
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .mesh import new_id


class Key:
    def __init__(self, algorithm="ES256", key_id=None):
        self.algorithm, self.id = algorithm, key_id or new_id()
        is_rsa = algorithm[0] in "RP"
        self.private = (
            rsa.generate_private_key(65537, 2048)
            if is_rsa
            else ec.generate_private_key(ec.SECP256R1())
        )

    @property
    def jwk(self):
        written = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.private.public_key(), True)
        return written | {"kid": self.id, "use": "sig"}

    def sign(self, claims):
        """A claim that is None is left out. `iat`, `nbf` and `exp` count from now."""
        claims = {k: v for k, v in ({"iat": 0, "exp": 600} | claims).items() if v is not None}
        for name in claims.keys() & {"iat", "nbf", "exp"}:
            claims[name] += int(time.time()) if isinstance(claims[name], int) else ""
        payload = json.dumps(claims).encode()
        return jwt.api_jws.encode(payload, self.private, self.algorithm, {"kid": self.id})

    def forgeries(self, claims):
        """By name: what anyone can make from a good token and the public key."""
        head, body, signature = self.sign(claims).split(".")
        other = self.sign(claims | {"scopes": ["*"], "scope": "*"}).split(".")[1]
        unsigned, shared = (
            f"{_encoded({'alg': a, 'kid': self.id})}.{body}" for a in ("none", "HS256")
        )
        public = self.private.public_key().public_bytes(
            Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
        )
        mac = _encoded(hmac.digest(public, shared.encode(), "sha256"))
        other_kind = "RS256" if self.algorithm == "ES256" else "ES256"
        return {
            "text": "open-sesame",
            "two parts": f"{head}.{body}",
            "no signature": f"{head}.{body}.",
            "half a signature": f"{head}.{body}.{signature[:40]}",
            "other claims": f"{head}.{other}.{signature}",
            "claims that are a list": f"{head}.{_encoded([])}.{signature}",
            "a header nested too deep": f"{_encoded(b'[' * 5000)}.{body}.{signature}",
            "a list as the key id": f"{_encoded({'alg': 'ES256', 'kid': []})}.{body}.{signature}",
            "algorithm none": f"{unsigned}.",
            "the public key as an HMAC secret": f"{shared}.{mac}",
            "another key with the same id": Key(self.algorithm, self.id).sign(claims),
            "another kind of key with the same id": Key(other_kind, self.id).sign(claims),
            "an unknown key": Key().sign(claims),
        }


def _encoded(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Gateway:
    def __init__(self, caller, name=None, kind="gateway"):
        self.caller, self.name, self.kind, self.key = caller, name or new_id("gw-"), kind, Key()

    def announce(self, *keys, **changes):
        now = int(time.time() * 1000)
        card = {
            "component_type": self.kind,
            "component_id": self.name,
            "jwks": {"keys": [key.jwk for key in keys or [self.key]]},
            "issued_at": now,
            "expires_at": now + 3_600_000,
        }
        topic = f"{self.caller.base}/trust/{self.kind}/{self.name}"
        self.caller.connection.broadcast(topic, json.dumps(card | changes).encode())

    @asynccontextmanager
    async def announcing(self, interval=0.1):
        async def repeat():
            while True:
                self.announce()
                await asyncio.sleep(interval)

        repeating = asyncio.create_task(repeat())
        try:
            yield self
        finally:
            repeating.cancel()

    def claims(self, task_id, user="ada", **more):
        return {"iss": self.name, "sub": user, "task_id": task_id, "scopes": ["chat"]} | more

    def proof(self, task_id, user="ada", **claims):
        """A message's properties."""
        return {"userId": user, "authToken": self.key.sign(self.claims(task_id, user, **claims))}

    async def send(self, text, user="ada", *, claims=None, properties=None, **options):
        task_id = options.pop("task_id", None) or new_id()
        token = self.key.sign(self.claims(task_id, user) | (claims or {}))
        properties = {"authToken": token} | (properties or {})
        return await self.caller.send(
            text, task_id=task_id, user=user, properties=properties, **options
        )

    async def ask(self, *args, **options):
        return await (await self.send(*args, **options)).ended()


class Provider(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server = self.server
            server.requests.append(self.path)
            keys = {"keys": [key.jwk for key in server.keys]}
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps(keys if self.path == "/keys" else server.document).encode())

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.document = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.keys, self.status, self.requests = [Key("RS256")], 200, []

    def claims(self, user="ada", **more):
        return {"iss": self.url, "aud": "tester", "sub": user, "scope": "openid chat"} | more

    def token(self, user="ada", **claims):
        return self.keys[0].sign(self.claims(user, **claims))


@contextmanager
def oidc_provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
