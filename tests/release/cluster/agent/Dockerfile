ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY agent.py agent_card.json /agent/
