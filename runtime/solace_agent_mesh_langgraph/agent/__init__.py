"""Finds and checks the graph, the card and langgraph.json."""
