"""The official base sets no SSL_CERT_FILE and has no /etc/mime.types. Nothing may rely on them."""

from tests.release.image.containers import IMAGE, engine, run
from tests.support.certificates import Certificates
from tests.support.postgres import PostgresServer


def test_the_base_is_as_bare_as_the_official_one():
    script = "printenv SSL_CERT_FILE SSL_CERT_DIR; ls /etc/mime.types /usr/bin/python3 2>/dev/null"
    assert run("sh", "-c", script, check=False).stdout == ""


def test_office_and_data_files_have_their_types():
    script = """
from solace_agent_mesh_langgraph.protocol.media_types import type_of

for extension in "docx", "xlsx", "pptx", "yaml", "toml", "sql":
    print(type_of(f"file.{extension}"))
"""
    office = "application/vnd.openxmlformats-officedocument"
    assert run("python", "-c", script).stdout.split() == [
        f"{office}.wordprocessingml.document",
        f"{office}.spreadsheetml.sheet",
        f"{office}.presentationml.presentation",
        *("application/yaml", "application/toml", "application/sql"),
    ]


def test_sslrootcert_system_trusts_the_images_bundle(tmp_path):
    script = """
import sys, psycopg
from solace_agent_mesh_langgraph.storage.postgres.database import connection_options

print(psycopg.connect(**connection_options(sys.argv[1])).pgconn.ssl_in_use)
"""
    certificates = Certificates(tmp_path)
    with PostgresServer() as server:
        server.serve_tls(certificates)

        def connect(*flags):
            command = ["python", "-c", script, f"{server.url()}?sslrootcert=system"]
            return engine("run", "--rm", "--network=host", *flags, IMAGE, *command, check=False)

        assert "certificate verify failed" in connect().stdout
        trusted = f"--volume={certificates.ca}:/etc/ssl/certs/ca-certificates.crt:ro"
        assert connect(trusted).stdout == "True\n"
