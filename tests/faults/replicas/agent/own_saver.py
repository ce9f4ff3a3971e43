"""The same graph, with a checkpointer of its own that the replicas share."""

import sqlite3

from agent import FOLDER, builder
from langgraph.checkpoint.sqlite import SqliteSaver

saver = SqliteSaver(sqlite3.connect(FOLDER / "own.db", check_same_thread=False))
graph = builder.compile(checkpointer=saver)
