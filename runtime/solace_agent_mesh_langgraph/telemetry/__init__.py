"""Logs, metrics and traces, each an observer of the engine."""
