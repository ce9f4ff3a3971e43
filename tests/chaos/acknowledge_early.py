"""Runs an agent with the very fault that the fault test has to notice."""

from solace_agent_mesh_langgraph.cli import main
from solace_agent_mesh_langgraph.mesh.dispatch import Dispatcher

on_request = Dispatcher.on_request


def acknowledge_first(self, message):
    message.ack()
    on_request(self, message)


Dispatcher.on_request = acknowledge_first
main()
