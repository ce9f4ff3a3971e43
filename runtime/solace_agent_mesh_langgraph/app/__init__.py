"""Starts and stops the parts: as a process, from a program, or in a web app."""
