import shutil

import pytest

from tests.support import ROOT
from tests.support.python import run_python


@pytest.mark.parametrize(
    "source",
    [
        "def test_it(): pytest.skip('no')",
        "@pytest.mark.xfail\ndef test_it(): assert False",
        "pytest.importorskip('no_such_module')",
    ],
)
def test_a_skipped_test_fails_the_run(tmp_path, source):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_skip.py").write_text(f"import pytest\n{source}\n")
    run = run_python(["-m", "pytest", "-p", "no:cacheprovider", tmp_path], cwd=ROOT)
    assert run.returncode != 0
    assert "A skipped test counts as a failure" in run.stdout
