"""Makes the event loop that an agent runs on."""

import asyncio
import sys


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        # uvloop does not support Windows, and psycopg does not support its default loop.
        return asyncio.SelectorEventLoop()
    import uvloop

    return uvloop.new_event_loop()
