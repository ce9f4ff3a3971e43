"""Bounded storage inside one process."""
