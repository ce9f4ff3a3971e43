import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT
from tests.support.python import environment, start_python


@contextmanager
def replica_process(program, *arguments):
    """Runs the program, and gives its process and a function for the lines that it has printed."""
    with tempfile.NamedTemporaryFile() as output, tempfile.TemporaryFile() as nothing:
        streams = {"stdin": nothing, "stdout": output, "stderr": output}
        process = start_python(["-c", program, *arguments], cwd=ROOT, env=environment(), **streams)
        try:
            yield process, lambda: Path(output.name).read_text().splitlines()
        finally:
            process.kill()
            process.wait()
