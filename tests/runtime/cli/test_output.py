"""What an agent sends stays harmless on the user's screen and disk."""

import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.cli import calling
from solace_agent_mesh_langgraph.cli.screen import Screen, harmless
from solace_agent_mesh_langgraph.engine.channel import Delta
from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.tasks import Content, Outcome

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.text(st.characters()))
@example("\x1b[2J\x9b1m\r\x07\ud800")
def test_no_control_character_reaches_the_terminal(text):
    controls = {each for each in harmless(text) if unicodedata.category(each) in ("Cc", "Cs")}
    assert controls <= {"\n", "\t"}


@seeded
@given(st.text())
@example("../../.bashrc")
@example("-rf")
@example("-.env")
@example("x" * 999 + ".txt")
def test_a_file_stays_in_its_folder_and_replaces_nothing(name):
    with tempfile.TemporaryDirectory() as folder:
        paths = [calling.save_file(name, content, Path(folder)) for content in (b"1", b"2")]

        assert [path.read_bytes() for path in paths] == [b"1", b"2"]
        assert {path.parent for path in paths} == {Path(folder)}
        assert not any(path.name.startswith((".", "-")) for path in paths)


def test_a_file_too_large_for_a_message_is_refused(tmp_path):
    (tmp_path / "big").write_bytes(bytes(calling.MAX_FILE_BYTES + 1))
    with pytest.raises(TaskError, match="larger than 7,000,000 bytes"):
        calling.read_file(tmp_path / "big")


@pytest.mark.parametrize(
    ("streamed", "final", "shown"),
    [
        (["one ", "two"], "one two", "one two\n"),
        (["Let me see.\n\n", "Sunny."], "Sunny.\n", "Let me see.\n\nSunny.\n"),
        (["one "], "one two", "one two\n"),
        (["Let me see."], "Sunny.", "Let me see.\nSunny.\n"),
        ([], "Sunny.", "Sunny.\n"),
    ],
)
def test_the_answer_is_shown_whole_and_once(capsys, streamed, final, shown):
    screen = Screen()
    for text in streamed:
        screen.update(Delta(text))
    screen.finish(Outcome("completed", Content(final)))

    assert capsys.readouterr().out == shown
