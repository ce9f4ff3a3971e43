"""Tells which text nothing in the graph can still change, so that the user may watch it."""
