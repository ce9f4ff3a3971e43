"""An MCP server: over HTTP on the given port, or else over stdio."""

import os
import signal
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("helper", log_level="ERROR")


@server.tool()
def pid() -> str:
    """Gives the server's process id."""
    return str(os.getpid())


@server.tool()
def crash() -> str:
    """Dies in mid call."""
    os.kill(os.getpid(), signal.SIGKILL)


if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
