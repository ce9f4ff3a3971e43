"""Runs an agent with the very fault that the fault test has to notice."""

from solace_agent_mesh_langgraph.cli import main
from solace_agent_mesh_langgraph.mesh.dispatch import Dispatcher

on_message = Dispatcher.on_message


def acknowledge_first(self, message):
    message.ack()
    on_message(self, message)


Dispatcher.on_message = acknowledge_first
main()
