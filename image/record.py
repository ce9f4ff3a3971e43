"""Writes down, at build time, what later installs must leave working. See fit-runtime."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

RECORD = Path("/opt/venv/share/runtime")

runtime = distribution("solace-agent-mesh-langgraph")
extras = runtime.metadata.get_all("Provides-Extra", []) if sys.argv[1] == "-full" else []
[wheel] = RECORD.glob("*.whl")
(RECORD / "requirements.txt").write_text(f"{wheel}[{','.join(extras)}]\n".replace("[]", ""))

# pip takes no extras in a constraint. The runtime's own pin keeps a namesake on an index out.
ranges = [f"{runtime.name}=={runtime.version}"]
for needed in map(Requirement, runtime.requires or ()):
    applies = not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ["", *extras])
    if applies and needed.specifier:
        ranges.append(f"{needed.name}{needed.specifier}")
Path("/opt/venv/constraints.txt").write_text("\n".join(ranges) + "\n")
