"""Puts a paused graph's questions to the user, and reads the answers."""
