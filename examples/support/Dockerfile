ARG BASE_IMAGE=solace-agent-mesh-langgraph:latest
FROM ${BASE_IMAGE}
COPY requirements.txt /agent/
RUN pip install --no-cache-dir -r /agent/requirements.txt
COPY agent.py charts.py orders.py agent_card.json /agent/
