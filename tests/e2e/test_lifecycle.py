"""Starting, stopping and losing the broker, with real processes and signals."""

import asyncio
import signal

import pytest

from solace_agent_mesh_langgraph import serve
from tests.support.broker import BrokerProcess, Relay, free_port
from tests.support.exchange import until
from tests.support.fixtures import Site

SERVE = [
    "-c",
    "import solace_agent_mesh_langgraph as sam, tester; sam.serve(tester.graph, 'agent_card.json')",
]
NO_HANDLERS = [
    "-c",
    "import asyncio, logging, tester, solace_agent_mesh_langgraph as sam\n"
    "logging.basicConfig(level='INFO')\n"
    "card = {'name': 'Tester', 'description': 'Tests.'}\n"
    "server = sam.A2ALangchainServer(tester.graph, sam.broker_properties_from_env(), card)\n"
    "asyncio.run(server.start())",
]


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (None, signal.SIGINT),
        *((each, signal.SIGTERM) for each in (["main.py"], NO_HANDLERS, SERVE)),
    ],
    ids=["run", "A2ALangchainServer", "A2ALangchainServer with no handlers", "serve"],
)
async def test_a_signal_lets_running_work_finish_and_leaves_the_rest(site, mesh, command, number):
    agent = site.start(command=command)
    running = await (await mesh.send("sleep 2")).reached("sleeping")
    agent.signal(number)
    await until(lambda: "Stopping" in agent.log)
    late = await mesh.send("hello")
    assert (await running.ended()).text == "awake"
    assert agent.wait() == 0
    assert "WARNING" not in agent.log and "Traceback" not in agent.log
    assert not late.replies
    site.start()
    assert (await late.ended()).text == "echo: hello"


async def test_on_a_temporary_queue_latecomers_are_told(site, mesh):
    agent = site.start(SAM_QUEUE_TYPE="temporary")
    await (await mesh.send("sleep 100")).reached("sleeping")
    agent.signal(signal.SIGTERM)
    await until(lambda: "Stopping" in agent.log)
    late = await mesh.ask("hello")
    assert late.state == "failed" and "shut down" in late.text


@pytest.mark.parametrize("command", [None, SERVE], ids=["run", "serve"])
async def test_on_a_temporary_queue_unfinished_work_and_the_backlog_are_told(site, mesh, command):
    limits = {"SAM_SHUTDOWN_GRACE_SECONDS": 0.2, "SAM_MAX_CONCURRENT_REQUESTS": 2}
    agent = site.start(command=command, SAM_QUEUE_TYPE="temporary", **limits)
    tasks = [
        await (await mesh.send(f"{how} 100")).reached("sleeping") for how in ("sleep", "block")
    ]
    tasks += [await mesh.send("hello") for _ in range(30)]
    assert await asyncio.to_thread(agent.stop) == 0
    for task in tasks:
        assert (await task.ended()).state == "failed" and "shut down" in task.text


async def test_a_second_signal_exits_at_once(site, mesh):
    agent = site.start(SAM_SHUTDOWN_GRACE_SECONDS=100)
    await (await mesh.send("sleep 100")).reached("sleeping")
    agent.signal(signal.SIGTERM)
    agent.wait_for_log("Stopping")
    assert agent.stop() == 128 + signal.SIGTERM


async def test_cancel_reaches_a_running_task_and_the_backlog_when_every_slot_is_busy(site, mesh):
    site.start(SAM_MAX_CONCURRENT_REQUESTS=1)
    running = await (await mesh.send("sleep 100")).reached("sleeping")
    small, large, last = [await mesh.send(text) for text in ("a", "b" * 20_000, "c")]
    await mesh.cancel(large.task_id)
    await mesh.cancel(small.task_id)
    assert (await small.ended()).state == "canceled"
    await mesh.cancel(running.task_id)
    assert (await last.ended()).text == "echo: c"
    assert [(len(t.replies), t.state) for t in (running, small, large)] == [(1, "canceled")] * 3


async def test_it_serves_again_after_a_cut_and_after_a_broker_restart():
    with BrokerProcess() as broker, Relay(broker.port) as relay, Site(broker.url) as site:
        agent = site.start(SOLACE_BROKER_URL=relay.url, SAM_DISCOVERY_INTERVAL_SECONDS=0.2)
        async with site.caller() as mesh:
            running = await (await mesh.send("sleep 0.5")).reached("sleeping")
            relay.cut(refuse_for=1)
            assert (await running.ended()).text == "awake"
            assert (await mesh.ask("one")).text == "echo: one"
            # The queue delivers the request again, and that may get the stored reply once more.
            assert all(reply == running.replies[0] for reply in running.replies)
        broker.restart()
        async with site.caller() as mesh:
            await mesh.card()
            assert (await mesh.ask("two")).text == "echo: two"
        assert agent.stop() == 0


def failure_of(site, *args, **env):
    agent = site.process(*args, **env).launch()
    assert agent.wait() == 1
    return agent.log


def test_an_unreachable_broker_or_a_refused_login_is_one_clear_line():
    with BrokerProcess(user="me", password="right") as broker:
        site, nowhere = Site(broker.url), f"tcp://127.0.0.1:{free_port()}"
        quiet = {"LOG_LEVEL": "WARNING"}
        [unreachable] = failure_of(site, SOLACE_BROKER_URL=nowhere, **quiet).splitlines()
        [refused] = failure_of(site, SOLACE_BROKER_PASSWORD="hunter2", **quiet).splitlines()
    assert nowhere in unreachable
    assert "SOLACE_BROKER_PASSWORD" in refused and "hunter2" not in refused


def test_all_problems_are_reported_together(site):
    bad = {
        "SAM_QUEUE_TYPE": "sharde",
        "SAM_MAX_CONCURRENT_REQUESTS": "many",
        "SOLACE_BROKER_VALIDATE_CERTS": "flase",
        "SAM_DATABASE_URL": "mysql://me:hunter2@db/x",
        "SAM_NAMESPACE": "a/>",
    }
    log = failure_of(site, "tester.py:nothing", **bad)
    assert all(name in log for name in [*bad, "nothing"])
    assert "Traceback" not in log and "hunter2" not in log


def test_agent_code_starts_as_a_script_would_and_its_factory_is_closed(site, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import asyncio, contextlib, signal\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "asyncio.run(asyncio.sleep(0))\n"
        "@contextlib.asynccontextmanager\n"
        "async def graph():\n"
        "    yield lambda text: text\n"
        "    print('factory closed')\n"
    )
    agent = site.start(None, directory=tmp_path)
    assert agent.stop() == 0 and "factory closed" in agent.log


def test_a_projects_own_log_settings_do_not_stop_the_agent(site):
    agent = site.start(LOG_LEVEL="verbose", LOG_FORMAT="%(asctime)s %(message)s")
    assert agent.stop() == 0 and "INFO    Stopping" in agent.log


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_child_processes_take_signals_as_a_scripts_would(site, mesh, method):
    agent = site.start("children.py:graph")
    assert (await mesh.ask(method)).text == "[-15, -15, -15] [1, 2] -1 -15"
    assert "Stopping" not in agent.log
    assert agent.stop() == 0 and "Stopping" in agent.log


def test_a_signal_ends_an_import_that_hangs(site, tmp_path):
    (tmp_path / "agent.py").write_text("import time; print('hanging', flush=True); time.sleep(99)")
    agent = site.process(None, directory=tmp_path).launch()
    agent.wait_for_log("hanging")
    assert agent.stop() == 0


def test_an_unnamed_agent_may_not_share_a_database(site):
    program = "import solace_agent_mesh_langgraph as sam; sam.serve(lambda text: text)"
    database = f"postgresql://127.0.0.1:{free_port()}/none"
    assert "needs a name" in failure_of(site, command=["-c", program], SAM_DATABASE_URL=database)


async def test_serve_inside_a_loop_names_the_alternatives():
    with pytest.raises(RuntimeError, match="create_app"):
        serve(lambda text: text)
