"""Other people's programs, which the Makefile installs so that no test waits for a download."""

from pathlib import Path


def installed(name):
    folder = Path(__file__).parents[2] / ".cache" / name
    assert (folder / ".ready").exists(), "Run `make test-tools` first."
    return folder
