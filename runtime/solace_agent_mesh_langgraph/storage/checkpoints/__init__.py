"""LangGraph's checkpointer for both storages. Each provides only the rows, as `ThreadTables`."""
