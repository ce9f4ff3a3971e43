import json
import re

from tests.release.image.containers import IMAGE, LOCKED_DOWN, engine, run

BYTES = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def test_the_image_adds_at_most_130_mb_to_its_base():
    history = engine("history", "--no-trunc", "--format={{.Size}} {{.CreatedBy}}", IMAGE).stdout
    # The newest layer comes first, and tini is the first that we add.
    ours, _ = history.split("/usr/bin/tini", 1)
    sizes = re.findall(r"^([\d.]+) ?([kMG]?B) ", ours, re.MULTILINE)
    assert 50e6 < sum(float(number) * BYTES[unit] for number, unit in sizes) <= 130e6


def test_the_user_is_a_number_and_the_image_is_labelled():
    [image] = json.loads(engine("image", "inspect", IMAGE).stdout)
    assert image["Config"]["User"] == "10001:10001"
    assert image["Config"]["Labels"]["org.opencontainers.image.licenses"] == "Apache-2.0"
    assert run("id", "-un").stdout == "agent\n"


def test_no_build_tool_or_cache_is_left():
    script = """
        for tool in cc gcc strip uv; do command -v $tool; done
        ls -d /src /home/agent/.cache/* /var/lib/apt/lists/*_* 2>/dev/null; true
    """
    assert run("sh", "-c", script).stdout == ""


def test_every_module_has_current_bytecode():
    script = "python -m compileall /opt/venv/lib | grep -c ^Compiling"
    assert run("sh", "-c", script, check=False).stdout == "0\n"


def test_the_shrunk_libraries_load_and_work():
    script = """
import ctypes, pathlib
import psycopg, xxhash, yaml, zstandard
from cryptography.hazmat.primitives.asymmetric import ed25519

libraries = list(pathlib.Path("/opt/venv/lib").rglob("*.so"))
for library in libraries:
    ctypes.CDLL(library)
key = ed25519.Ed25519PrivateKey.generate()
key.public_key().verify(key.sign(b"text"), b"text")
print(len(libraries) > 10, psycopg.pq.__impl__, zstandard.decompress(zstandard.compress(b"text")))
print(yaml.load("[1]", yaml.CSafeLoader), xxhash.xxh32_hexdigest(b""))
"""
    assert run("python", "-c", script, flags=LOCKED_DOWN).stdout == (
        "True binary b'text'\n[1] 02cc5d05\n"
    )
