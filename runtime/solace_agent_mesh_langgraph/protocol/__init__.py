"""A2A as data, for both transports and for calls to peers. Nothing here does I/O."""
