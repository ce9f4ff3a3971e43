"""The three clouds' object stores, on loopback."""

import base64
import os
import re
import subprocess
import threading
from contextlib import contextmanager

from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from werkzeug.serving import make_server

from tests.support.installed import installed

ACCOUNT, ACCOUNT_KEY = "tests", base64.b64encode(b"a key for tests").decode()


class S3OrGcsHandler(MotoRequestHandler):
    """GCS's XML API is S3's, with other names for some headers."""

    def make_environ(self):
        for name, value in self.headers.items():
            if name.startswith("x-goog-meta-"):
                self.headers[name.replace("goog", "amz", 1)] = value
        if self.headers["x-goog-if-generation-match"] == "0":
            self.headers["If-None-Match"] = "*"
        if self.headers.get("Authorization", "Bearer").startswith("Bearer"):
            del self.headers["Authorization"]
            self.headers["Authorization"] = "AWS test:test"  # moto refuses anonymous reads
        return super().make_environ()


@contextmanager
def moto():
    s3 = create_backend_app("s3")
    server = make_server("127.0.0.1", 0, s3, threaded=True, request_handler=S3OrGcsHandler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


@contextmanager
def azurite(folder):
    """Microsoft's emulator of Azure Blob Storage."""
    flags = "--blobHost 127.0.0.1 --blobPort 0 --silent --disableTelemetry --skipApiVersionCheck"
    with subprocess.Popen(
        [
            installed("node") / "node_modules/.bin/azurite-blob",
            *flags.split(),
            "--inMemoryPersistence",
        ],
        cwd=folder,
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            urls = (re.search(r"listens on (http\S+)", line) for line in process.stdout)
            yield next(filter(None, urls))[1]
        finally:
            process.kill()
