"""The versions of A2A that the agent speaks, the preferred one first."""

from .dialect import Dialect
from .v03 import V03
from .v1 import V1

DIALECTS: dict[str, Dialect] = {each.version: each for each in (V1(), V03())}
