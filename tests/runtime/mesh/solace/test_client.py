"""What we assume about `solace-pubsubplus`. An upgrade that changes it fails here.

Its Python layer runs in a process of its own, because importing it reconfigures logging.
"""

import ast
import asyncio
import ctypes
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.mesh.solace import QueueSpec, login, message, native

PROPERTIES = {"s": "hé", "n": -(2**62), "f": 1.5, "d": {"x": [True, None, {"y": []}], "e": None}}
CONFIG = """
import sys
config = {
    "solace.messaging.transport.host": sys.argv[1],
    "solace.messaging.service.vpn-name": "default",
    "solace.messaging.authentication.scheme.basic.username": "default",
    "solace.messaging.authentication.scheme.basic.password": "default",
}
"""


def python(code, *arguments):
    # The Python layer has bad escapes in its docstrings.
    command = [sys.executable, "-Wignore::SyntaxWarning", "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return ast.literal_eval(done.stdout)


def test_names_codes_and_layouts_are_the_clients():
    names, constants, sizes, types = python("""
from ctypes import sizeof
from solace.messaging.config import _ccsmp_property_mapping as mapping, _sol_constants as codes
from solace.messaging.core import _message as m, _receive as r, _solace_session as s
from solace.messaging._solace_logging._core_api_log import SolClientErrorInfo
constants = {k: v for k, v in vars(codes).items() if type(v) is int}
constants |= {each.name: each.value for each in codes._SolClientFlowEvent}
structures = (s.SolClientServiceCreateFuncInfo, r.SolClientFlowCreateFuncInfo,
    r.SolClientFlowCreateRxCallbackFuncInfo, s.SolClientServiceEventCallbackInfo,
    SolClientErrorInfo, m._SolClientField)
print((mapping.CCSMP_SESSION_PROP_MAPPING, constants, [sizeof(each) for each in structures],
    {each.name: each.value for each in m._SolClientFieldType}))
""")
    assert {key: name for key, name in names.items() if name.startswith("SESSION_")} == login.NAMES
    for kind, events in {"SESSION": native.SessionEvent, "FLOW": native.FlowEvent}.items():
        for event in events:
            assert constants[f"SOLCLIENT_{kind}_EVENT_{event.name}"] == event
    ours = (native.Callbacks, native.Callbacks, native.Dispatch, native.EventInfo, native.ErrorInfo)
    assert sizes == [ctypes.sizeof(each) for each in (*ours, native.Field)]
    for code, member in message._MEMBERS.items():
        assert types[f"SOLCLIENT_{member.upper()}"] == code


async def test_messages_pass_to_and_from_the_python_layer(broker, connect, topic, inbox):
    """SAM uses that layer. So may a graph, in our process: this script loads both."""
    script = f"""{CONFIG}
import solace_agent_mesh_langgraph.mesh.solace
from solace.messaging.messaging_service import MessagingService
from solace.messaging.resources.topic import Topic
from solace.messaging.resources.topic_subscription import TopicSubscription
service = MessagingService.builder().from_properties(config).build().connect()
receiver = service.create_direct_message_receiver_builder().build().start()
receiver.add_subscription(TopicSubscription.of("{topic}/back"))
publisher = service.create_persistent_message_publisher_builder().build().start()
for payload in ("téxt", bytearray(b"a\\0b")):
    publisher.publish_await_acknowledgement(payload, Topic.of("{topic}"), 30_000, {PROPERTIES})
reply = receiver.receive_message(30_000)
print((reply.get_payload_as_string(), bytes(reply.get_payload_as_bytes()), reply.get_properties()))
service.disconnect()
"""
    connection = await connect(broker.url)
    await connection.consume(QueueSpec(None), [topic], inbox)
    peer = asyncio.create_task(asyncio.to_thread(python, script, broker.url))
    assert await inbox.holds(2) == ["téxt".encode(), b"a\0b"]
    assert repr(inbox[0].properties) == repr(PROPERTIES)
    await connection.deliver(f"{topic}/back", b"{}", inbox[0].properties)
    assert repr(await peer) == repr((None, b"{}", PROPERTIES))


def test_a_process_may_exit_in_the_midst_of_traffic(broker, topic):
    script = f"""{CONFIG}
import asyncio, solace
from solace_agent_mesh_langgraph.mesh.solace import Connection, QueueSpec
async def main():
    connection, received = Connection(config), asyncio.Event()
    await connection.open()
    await connection.consume(QueueSpec(None), ["{topic}"], lambda _: received.set())
    for _ in range(250):
        connection.publish("{topic}", b"x")
    print(await received.wait())
asyncio.run(main())
"""
    assert python(script, broker.url)


text = st.text("a/ é☃😀\n")
names = text.filter(bool)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary()
values = st.recursive(scalars | text, lambda inner: st.lists(inner) | st.dictionaries(names, inner))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.dictionaries(names, values, max_size=4), st.binary())
def test_any_properties_come_back_as_they_went_in(properties, payload):
    handle = ctypes.c_void_p()
    native.check(native.message_api.solClient_msg_alloc(ctypes.byref(handle)))
    message.write_message(handle, "t", payload, properties)
    copy = message.read_message(handle, message.read_payload(handle))
    native.message_api.solClient_msg_free(ctypes.byref(handle))
    assert repr((copy.payload, copy.properties)) == repr((payload, properties))


@pytest.mark.parametrize(
    "damaged",
    [b"\x1c\x07\xff\xfe\xfd\xfc\0", b"\xfc\x07abcd\0", b"\x1c\xf0abcd\0", b"\x1c\x00abcd\0"],
    ids=["not UTF-8", "unknown type", "too long", "no length"],
)
async def test_damaged_properties_do_not_stop_the_flow(
    broker, connect, topic, inbox, altering, damaged
):
    def take(received):
        inbox(received)
        received.ack()

    await (await connect(broker.url)).consume(QueueSpec(None), [topic], take, window=1)
    async with altering(broker.port, b"\x1c\x07abcd\0", damaged) as url:
        sender = await connect(url)
        await sender.deliver(topic, b"bad", {"replyTo": "here", "damaged": "abcd"})
        await sender.deliver(topic, b"good")
        await sender.close()
    assert await inbox.holds(2) == [b"bad", b"good"]
    assert inbox[0].properties["replyTo"] == "here"
    assert inbox[0].properties.get("damaged") != "abcd"


async def test_properties_nested_too_deep_are_cut_off(broker, connect, topic, inbox, monkeypatch):
    connection, nested = await connect(broker.url), "bottom"
    for _ in range(100):
        nested = [nested]
    consumer = await connection.consume(QueueSpec(None), [topic], inbox, window=1)
    connection.publish(topic, b"fills the window")
    with monkeypatch.context() as patch:
        patch.setattr(message, "MAX_DEPTH", 200)
        await connection.deliver(topic, b"deep", {"deep": nested, "replyTo": "here"})
    consumer.set_window(0)
    await inbox.holds(2)
    properties = inbox[1].properties
    assert repr(properties) == f"{{'deep': {'[' * 32}None{']' * 32}, 'replyTo': 'here'}}"
    await connection.deliver("elsewhere", b"what was read can be echoed", properties)
