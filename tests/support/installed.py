"""Finds other people's programs. As a script, it says which tests `make test` leaves out."""

import shutil
import subprocess
from pathlib import Path


def installed(name):
    """The Makefile installs these, so that no test waits for a download."""
    folder = Path(__file__).parents[2] / ".cache" / name
    assert (folder / ".ready").exists(), "Run `make test-tools` first."
    return folder


def postgres_binaries():
    folders = [Path(found).resolve().parent] if (found := shutil.which("initdb")) else []
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if shutil.which("pg_config"):
        printed = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True).stdout
        folders.append(Path(printed.strip()))
    return next((folder for folder in folders if (folder / "postgres").is_file()), None)


if __name__ == "__main__":
    print(
        "Leaving out the tests on PgBouncer, pgvector, Azurite, Google ADK and JavaScript",
        "(CI=true make test runs them)"
        + ("." if postgres_binaries() else ", and those on Postgres, which is not installed."),
    )
