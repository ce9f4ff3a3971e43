"""Finds and checks the graph and the card."""
