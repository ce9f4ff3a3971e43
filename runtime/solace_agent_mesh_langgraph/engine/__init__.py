"""Orders the work. Transports enter through `service`; LangGraph stays behind `execution`."""
