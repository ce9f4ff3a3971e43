"""The echo graph behind a2a-adapter: `adapter.py PORT`."""

import logging
import sys

import graphs
from a2a_adapter import LangGraphAdapter, serve_agent


class Invoking(LangGraphAdapter):
    def supports_streaming(self):
        return False  # its streaming path answers with a placeholder


logging.basicConfig(level="ERROR")
serve_agent(
    Invoking(graphs.echo.compile()), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning"
)
