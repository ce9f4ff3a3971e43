"""The Solace connection, and SAM's dialect of A2A."""
