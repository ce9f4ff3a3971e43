"""One seed: the bare graph, then the served one on each storage, and where they differ."""

import asyncio
import logging
import os
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from random import Random

from solace_agent_mesh_langgraph.storage import chunks

from .bare import converse
from .graphs import IS_OLDEST
from .served import Life, read_journal

LIFE_SECONDS = 90  # after which it is taken to hang


def run_seed(seed, length, kills, database_urls):
    """Gives the problems, and counts of what was tried. A URL of None is the embedded database."""
    turns, keys, features = asyncio.run(converse(seed, length))
    problems, tried = [], Counter(features)
    for url in database_urls:
        with tempfile.TemporaryDirectory() as folder:
            journal = serve(seed, turns, len(keys), kills, Path(folder), url)
        found = compare(turns, keys, journal) or repeats(journal)
        problems += [f"seed {seed} on {'Postgres' if url else 'SQLite'}: {each}" for each in found]
        tried.update(entry[0] for entry in journal)
    return problems, tried


def serve(seed, turns, runs, kills, folder, url):
    """Gives the journal of all the lives. A fork has imported everything, and so starts at once."""
    draw = Random(f"kills {seed}")
    moments = runs * (6 if url else 10)  # roughly
    (folder / "journal").touch()
    for fatal in [*(draw.randint(1, moments // kills + 1) for _ in range(kills)), None]:
        # A cache can hide a chunk that the database has lost.
        cache_bytes = draw.choice([1, chunks.CACHE_BYTES])
        if not (child := os.fork()):
            live(Life(seed, turns, folder, fatal), url, cache_bytes)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            break
    return read_journal(folder) + ([["exited", code]] if code else [])


def live(life, url, cache_bytes):
    try:
        signal.alarm(LIFE_SECONDS)
        logging.disable()  # an outcome has its error's text
        chunks.CACHE_BYTES = cache_bytes
        asyncio.run(life.serve(url))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def compare(turns, keys, journal):
    """The first difference, since the others follow from it."""
    results = {entry[1]: entry[2] for entry in journal if entry[0] == "turn"}
    for turn in turns:
        if (found := results.get(turn.number, journal[-1])) != turn.expected:
            return [f"{turn} gave {found}"]
    ran = {entry[1] for entry in journal if entry[0] == "began"}
    return [f"other nodes ran, or with other input: {sorted(ran ^ keys)}"] if ran != keys else []


def repeats(journal):
    """A node is finished once its result is stored, or a later step of its turn has begun."""
    problems, key_of, finished, reached = [], {}, set(), {}
    for kind, *details in journal:
        if kind == "stored":
            finished.add(key_of.get(details[0]))
        elif kind == "began":
            key, task, turn, step = details
            if IS_OLDEST and step is None:  # it resumes a subgraph's whole step, on any saver
                continue
            if key in finished or (step is not None and step < reached.get(turn, step)):
                problems.append(f"a finished node ran again in turn {turn}: {key}")
            key_of[task] = key
            reached |= {} if step is None else {turn: step}
    return problems
