"""Reads what models say, how they stop and why they fail, whichever the provider."""
