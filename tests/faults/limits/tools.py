import os
from pathlib import Path

AGENT = Path(__file__).parent / "agent"


def upload(size):
    return [("scan.pdf", "application/pdf", os.urandom(size))]


def journal(folder):
    """The process and the user of each run that was noted."""
    path = folder / "journal"
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def memory_mb(agent, field="VmRSS"):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1000
