"""Imports `ask_agent` only once it runs. A message is a URL, and what to say there."""


async def graph(text):
    from solace_agent_mesh_langgraph import ask_agent

    url, _, said = text.partition(" ")
    await ask_agent(url, said, ask_user=True)
    return (await ask_agent("Caller", "anything")).text
