"""The examples of the pages on getting started, testing and tools."""

from tests.manual.pages import blocks, shell
from tests.support.openai_server import OpenAIServer


def test_the_walkthroughs_examples(tmp_path):
    first, second = blocks("docs/guide.md", "sh")
    assert "You said: Good morning (message 1)" in shell(first + second, tmp_path)
    (tmp_path / "greeter/agent.py").write_text(*blocks("docs/guide.md", "python"))
    with OpenAIServer() as model:
        env = {"OPENAI_BASE_URL": model.base_url, "OPENAI_API_KEY": "key", "LLM_MODEL_NAME": "m"}
        assert shell("echo Bonjour | sam-langgraph dev greeter", tmp_path, **env).strip()
    assert model.requests[0]["messages"][-1]["content"] == "Bonjour"


def test_the_example_of_a_test(tmp_path):
    (tmp_path / "test_agent.py").write_text(*blocks("docs/testing.md", "python"))
    assert "1 passed" in shell("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest", tmp_path)


def test_the_way_in_for_an_existing_project(tmp_path):
    (tmp_path / "src/notes").mkdir(parents=True)
    (tmp_path / "src/notes/graph.py").write_text(*blocks("README.md", "python"))
    (tmp_path / "langgraph.json").write_text('{"graphs": {"notes": "./src/notes/graph.py:graph"}}')
    [commands] = blocks("docs/existing-project.md", "sh")

    # The graph asks a question, for which `dev` exits with 3.
    said = shell(commands.rstrip() + " || test $? = 3", tmp_path)

    assert "notes has no problems" in said and "Refund Hello?" in said
    assert (tmp_path / "Dockerfile").exists() and not (tmp_path / "agent.py").exists()
