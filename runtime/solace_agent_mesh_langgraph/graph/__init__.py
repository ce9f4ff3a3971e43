"""Runs LangGraph: makes its input, watches it, and reads its answer or its questions."""
