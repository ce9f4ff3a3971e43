ARG BASE_IMAGE=solace-agent-mesh-langgraph:latest
FROM ${BASE_IMAGE}
COPY agent.py agent_card.json /agent/
