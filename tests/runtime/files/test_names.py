import re
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.files import names
from solace_agent_mesh_langgraph.files.names import FileReference

seeded = settings(derandomize=True, deadline=None, database=None)
tricky = st.sampled_from([*"/\\.%?#: \n\0\uff0f\uff0e", "..", "%2F", "user:", "?version=1"])
texts = st.lists(tricky | st.text(max_size=4), max_size=8).map("".join)
levels = texts.map(lambda text: text.replace("/", "")).filter(bool)
versions = st.integers(0, 10**9)


@seeded
@given(texts, levels, levels, levels, versions)
def test_an_unencoded_uri_is_read_as_written(host, user, context, name, version):
    uri = f"artifact://{host}/{user}/{context}/{name}?version={version}"
    assert names.parse_uri(uri)[0] == FileReference(user, context, name, version)


@seeded
@given(levels, levels, levels, versions)
def test_our_uris_suit_a_url_parser_and_ours(user, context, name, version):
    uri = names.format_uri("demo", user, context, name, version)
    assert names.parse_uri(uri)[-1] == FileReference(user, context, name, version)
    assert (urlsplit(uri).path.count("/"), urlsplit(uri).query) == (3, f"version={version}")


@seeded
@given(texts, texts)
def test_no_uri_gives_a_level_that_leaves_its_folder(context, name):
    with suppress(TaskError):
        for candidate in names.parse_uri(f"artifact://app/ann/{context}/{name}"):
            for pair in names.spellings(candidate.context, candidate.name):
                assert not {"", ".", ".."} & set(pair)
                assert not {"/", "\0"} & set("".join(pair))


@seeded
@given(texts | texts.map(lambda text: text * 40 + ".metadata.json"))
def test_a_safe_name_is_stored_as_it_is(name):
    safe = names.safe_name(name)
    assert re.fullmatch(r"[\w.-]{1,200}", safe, re.ASCII)
    assert ".." not in safe and not safe.endswith(".metadata.json")
    assert names.spellings("chat", safe) == [("chat", safe)]
    assert names.safe_name(safe) == safe


@pytest.mark.parametrize(
    ("name", "safe"),
    [("out/Año 1.csv", "Ano_1.csv"), ("", "file"), ("x" * 300 + ".pdf", "x" * 196 + ".pdf")],
)
def test_safe_names_stay_recognisable(name, safe):
    assert names.safe_name(name) == safe


@pytest.mark.parametrize(
    "uri",
    [
        "file:///a/b/c/d",
        "artifact://chat/name",
        "artifact://app/ann/chat/",
        "artifact://app/ann/chat/a?version=-1",
        "artifact://app/ann/chat/a?version=²",
        "artifact://app/ann/chat/" + "a" * 5000,
    ],
    ids=lambda uri: uri[:50],
)
def test_a_malformed_uri_is_refused(uri):
    with pytest.raises(TaskError, match="must"):
        names.parse_uri(uri)
