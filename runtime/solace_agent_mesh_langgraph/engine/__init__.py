"""Runs a task on the graph and yields events. Knows no transport."""
