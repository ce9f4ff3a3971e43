import io
import json
import os
from unittest import mock

import pytest
from dotenv import dotenv_values
from hypothesis import given, settings
from hypothesis import strategies as st

from solace_agent_mesh_langgraph.errors import SetupError
from solace_agent_mesh_langgraph.settings.environment import env_str, prepare_environment
from tests.support.python import run_python


def environment(**variables):
    return mock.patch.dict(os.environ, variables, clear=True)


def normalized(raw):
    with environment(KEY=raw):
        prepare_environment(None)
        return os.environ["KEY"]


@pytest.mark.parametrize(
    ("raw", "value"),
    [
        ('"ws://broker:8008"', "ws://broker:8008"),
        ("'default'\r", "default"),
        ('  "a # b"  # the "real" one\r', "a # b"),
        (r'"one\ntwo \"2\" \\ \q"', 'one\ntwo "2" \\ \\q'),
        (r"'C:\new\'s'", r"C:\new's"),
        ("sam-demo/   # the namespace", "sam-demo/"),
        ("false\t#off", "false"),
        (" # nothing yet", ""),
        (" café \r", "café"),
        ('{"a": "b # c"}  # JSON', '{"a": "b # c"}'),
        ('""', ""),
    ],
)
def test_what_an_env_file_leaves_is_removed(raw, value):
    assert normalized(raw) == value


@pytest.mark.parametrize(
    "value",
    [
        'pa"ss',
        '"a","b"',
        "'a' or 'b'",
        '"unclosed',
        '"',
        "\"mixed'",
        '{"a": "b # c"}',
        "p#ss",
        "#fff",
        "the #1 agent",
        r"back\nslash",
        "pa${HOME}ss",
        '"first"\n# second\n',
    ],
)
def test_other_values_stay(value):
    assert normalized(value) == value


letters = st.sampled_from("ab nt\\'\"#=$é\t")
spaces = st.text(" \t", max_size=2)
comments = st.text(letters, max_size=8).map(" # {}".format) | st.just("")


def quoted(quote):
    piece = letters.filter(lambda letter: letter not in (quote, "\\")) | letters.map("\\{}".format)
    return st.lists(piece, max_size=10).map(lambda pieces: quote + "".join(pieces) + quote)


bare = st.from_regex(r"[a-z$\\][a-z\"'#=\\]{0,5}( [a-z\"']{1,3})?", fullmatch=True)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(spaces, quoted('"') | quoted("'") | bare, spaces, comments, st.sampled_from(["", "\r"]))
def test_a_line_means_what_it_means_to_python_dotenv(before, value, after, comment, ending):
    raw = before + value + after + comment + ending
    assert normalized(raw) == dotenv_values(stream=io.StringIO(f"KEY={raw}\n"))["KEY"]


@settings(derandomize=True, deadline=None)
@given(st.text(letters))
def test_only_one_layer_ever_comes_off(value):
    with environment(KEY=json.dumps(value, ensure_ascii=False)):
        assert env_str("KEY", "") == value
        prepare_environment(None)
        prepare_environment(None)
        assert os.environ["KEY"] == env_str("KEY", "") == value


def test_a_script_started_by_the_entrypoint_strips_nothing_more(tmp_path):
    (tmp_path / ".env").write_text("FROM_FILE='\"file\"'\n")
    script = (
        "from dotenv import load_dotenv\n"
        "from solace_agent_mesh_langgraph import env_str\n"
        "from solace_agent_mesh_langgraph.settings.environment import prepare_environment\n"
        "load_dotenv('.env'); prepare_environment(None)\n"
        "print(env_str('KEY'), env_str('FROM_FILE'))"
    )
    with mock.patch.dict(os.environ, KEY="'\"inner\"'", SAM_NORMALIZE_ENV=""):
        prepare_environment(None)
        output = run_python(["-c", script], cwd=tmp_path, env=dict(os.environ)).stdout
    assert output == '"inner" "file"\n'


def test_names_lose_what_podman_leaves_on_them():
    with environment(**{"\ufeffA": '"1"', "export B": "2", "C ": " 3"}):
        prepare_environment(None)
        assert dict(os.environ) == {"A": "1", "B": "2", "C": "3", "SAM_NORMALIZE_ENV": "false"}


def test_real_variables_win_over_the_file_unless_empty(tmp_path):
    text = '\ufeffA = "é"\r\n\r\nREAL=file\r\nEMPTY=file\r\nURL=tcp://${REAL}\r\nB=\'"b"\'\r\n'
    (tmp_path / ".env").write_bytes(text.encode())
    with environment(REAL="real", EMPTY='""', BLANK=""):
        prepare_environment(tmp_path)
        values = [os.environ[name] for name in ("A", "REAL", "EMPTY", "URL", "B", "BLANK")]
        assert values == ["é", "real", "file", "tcp://real", '"b"', ""]
        assert env_str("BLANK", "default") == "default"
        assert env_str("ABSENT") is None


def test_opting_out():
    with environment(KEY='"a" # b', SAM_NORMALIZE_ENV='"False"'):
        prepare_environment(None)
        assert os.environ["KEY"] == env_str("KEY") == '"a" # b'


def test_a_misspelt_opt_out_is_an_error():
    with environment(SAM_NORMALIZE_ENV="flase"), pytest.raises(SetupError, match="true or false"):
        prepare_environment(None)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_says_how_to_save_it(tmp_path, encoding):
    (tmp_path / ".env").write_text("KEY=café\n", encoding)
    with environment(), pytest.raises(SetupError, match="Save it as UTF-8"):
        prepare_environment(tmp_path)
