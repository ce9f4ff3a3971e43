import json

import pytest

from solace_agent_mesh_langgraph.agent.project import read_project
from solace_agent_mesh_langgraph.agent.project_checks import load_store_config, warnings
from solace_agent_mesh_langgraph.errors import SetupError


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def project(**store):
        (tmp_path / "langgraph.json").write_text(json.dumps({"store": store}))
        return read_project(tmp_path)

    return project


def test_a_provider_is_kept_for_later_and_unknown_keys_are_named(project):
    index = {"embed": "openai:text-embedding-3-small", "dims": 1536}
    found = project(index=index | {"fields": None, "ann_index_config": {}}, ttl={"default_ttl": 1})
    assert load_store_config(found) == {"index": index, "ttl": {"default_ttl": 1}}
    assert [*warnings(found)] == ['"store.index.ann_index_config" is not used.']


@pytest.mark.parametrize(
    ("store", "says"),
    [
        ({"index": "openai"}, '"store.index" must be an object'),
        ({"index": {"dims": 3}}, '"store.index.embed" must be "provider:model"'),
        ({"index": {"embed": "a:b", "dims": "3"}}, '"store.index.dims" must be the size'),
        ({"index": {"embed": "a:b", "dims": 3, "fields": "x"}}, "a list of paths"),
        ({"index": {"embed": "./gone.py:embed", "dims": 3}}, "There is no ./gone.py"),
        ({"index": {"embed": "a:b", "dims": 3, "distance_type": "far"}}, "cosine, l2 or"),
        ({"ttl": {"default_ttl": -1}}, "a number of minutes"),
        ({"ttl": {"default_ttl": True}}, "a number of minutes"),
        ({"ttl": {"refresh_on_read": "yes"}}, "true or false"),
    ],
)
def test_a_wrong_value_is_named(project, store, says):
    with pytest.raises(SetupError, match=says):
        load_store_config(project(**store))
