"""Run a LangGraph graph as an A2A agent on Solace Agent Mesh and over HTTP."""
