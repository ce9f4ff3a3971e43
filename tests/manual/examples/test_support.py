import os
import subprocess
import sys

from tests.manual.examples.conftest import EXAMPLES


def test_its_own_tests_pass_with_plain_pytest():
    alone = ["-c", "/dev/null", "--rootdir=.", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *alone],
        cwd=EXAMPLES / "support",
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout
