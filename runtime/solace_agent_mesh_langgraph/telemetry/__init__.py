"""Metrics and traces, each an observer of the engine."""
