"""An agent uses only the first schema of its search path, and leaves no earlier data behind."""

import re
import uuid

import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

from solace_agent_mesh_langgraph.errors import SetupError
from tests.runtime.storage.releases import PADDING, release, said, start  # noqa: F401
from tests.runtime.storage.tools import chain, note, query, run_turn
from tests.support import ROOT
from tests.support.postgres import PASSWORD, USER


def on_path(url, path):
    return f"{url}?options=-csearch_path%3D{path}"


@pytest.fixture
def use(open_store):
    """Runs a turn and stores an item. Gives how many of each the deployment then has."""

    async def use(url):
        shelves = []
        store = await open_store(url, prepare=lambda store: shelves.append(store.make_store({})))
        state = await run_turn(store, chain(note), {"log": []})
        await shelves[0].aput(("notes",), uuid.uuid4().hex, {})
        items = await shelves[0].asearch(("notes",))
        await store.close()
        return len(state["log"]), len(items)

    return use


@pytest.mark.parametrize("schema", ["prod", '"My,Prod"'])
async def test_two_schemas_are_two_deployments(url, use, schema, caplog):
    assert await use(url) == (1, 1)
    query(url, f"CREATE SCHEMA {schema}")
    with caplog.at_level("INFO"):
        assert await use(on_path(url, f"{schema},public")) == (1, 1)
    assert f"tables are in the schema {schema}" in caplog.text
    assert await use(url) == await use(on_path(url, f"{schema},public")) == (2, 2)


async def test_a_role_with_its_own_schema_starts_beside_another_langgraph_app(url, use):
    async with AsyncPostgresSaver.from_conn_string(url) as saver:
        await saver.setup()
    role = f"role_{uuid.uuid4().hex}"
    query(
        url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {role}"
    )
    assert await use(url.replace(f"//{USER}:", f"//{role}:")) == (1, 1)
    assert query(url, "SELECT 1 FROM public.checkpoints") == []


async def test_a_first_schema_that_is_missing_stops_the_start(url, open_store):
    with pytest.raises(SetupError, match="first schema does not exist"):
        await open_store(on_path(url, "prod,public"))


@pytest.mark.newer_langgraph
async def test_tables_that_an_earlier_release_used_further_along_stop_the_start(
    url,
    start,  # noqa: F811
    release,  # noqa: F811
    open_store,
    use,
):
    start(**release("1.1.0")).kill()
    query(url, "CREATE SCHEMA prod")
    for _ in ("before", "after another deployment has upgraded them"):
        with pytest.raises(SetupError, match="put public first") as raised:
            await open_store(on_path(url, "prod,public"))
        await use(on_path(url, "public,prod"))
    query(url, str(raised.value).partition("run: ")[2])
    assert await use(on_path(url, "prod,public")) == (1, 1)


@pytest.mark.newer_langgraph
async def test_the_manual_brings_along_what_an_earlier_release_kept_in_another_apps_tables(
    url,
    start,  # noqa: F811
    release,  # noqa: F811
    open_store,
    use,
):
    await use(url)
    tables = "SELECT string_agg(tablename, ',') FROM pg_tables WHERE tablename ~ '^sam_'"
    query(url, f"DROP TABLE {query(url, tables)[0][0]} CASCADE; CREATE SCHEMA prod")
    prod = on_path(url, "prod,public")
    old = start(SAM_DATABASE_URL=prod, **release("1.1.0"))
    async with old.caller() as caller:
        await caller.ask("one" + PADDING, context="chat")
    old.kill()

    page = (ROOT / "docs/storage.md").read_text()
    script = re.search(r"<!-- tested -->\s+```sql\n(.*?)```", page, re.S)[1]
    for table, statements in zip(["checkpoints", "store"], script.split("\n\n"), strict=True):
        with pytest.raises(SetupError, match=rf"kept data in public\.{table}"):
            await open_store(prod)
        query(prod, statements)
    assert await use(prod) == (1, 2)
    async with start(SAM_DATABASE_URL=prod).caller() as caller:
        assert said(await caller.ask("two", context="chat")) == ["one", "two"]
