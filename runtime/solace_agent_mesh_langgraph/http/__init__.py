"""Standard A2A over HTTP, and the probes."""
