"""What `dev` tells each of the agent's processes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Setup:
    directory: Path
    state_folder: Path
    broker_url: str
    namespace: str
    log_level: int
    name: str | None = None  # under which the chat is stored; known after the first start
