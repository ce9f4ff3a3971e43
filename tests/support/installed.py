"""Other people's programs, which the Makefile installs so that no test waits for a download."""

from tests.support import ROOT


def installed(name):
    folder = ROOT / ".cache" / name
    assert (folder / ".ready").exists(), "Run `make test-tools` first."
    return folder
