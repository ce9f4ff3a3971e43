"""A program as people write it for Solace's LangGraph wrapper."""

import asyncio
import json
import logging
import signal
from pathlib import Path

from tester import graph

from solace_agent_mesh_langgraph import A2ALangchainServer, broker_properties_from_env, env_str


async def main():
    logging.basicConfig(level=env_str("LOG_LEVEL", "INFO"))
    properties = broker_properties_from_env() | {"solace.messaging.client.name": "my-own-name"}
    server = A2ALangchainServer(
        langgraph_app=graph,
        broker_properties=properties,
        agent_card=json.loads(Path("agent_card.json").read_text()),
    )
    signalled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signalled.set)
    serving = asyncio.create_task(server.start())
    try:
        waiting = [serving, asyncio.create_task(signalled.wait())]
        await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
    finally:
        await server.stop()
        serving.cancel()


asyncio.run(main())
