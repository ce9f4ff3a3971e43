import json

import pytest


async def test_the_first_token_goes_alone_and_the_task_repeats_the_answer(caller):
    asked = await caller.ask("speak " + json.dumps(["Hel", "lo", " the", "re"]))
    assert asked.deltas[0] == "Hel"
    assert "".join(asked.deltas) == asked.text == "Hello there"


async def test_many_tokens_go_in_few_messages_and_none_after_the_reply(caller):
    asked = await caller.ask("count 5000")
    await caller.ask("flush")
    assert "".join(asked.deltas) == asked.text == "0123456789" * 500
    assert len(asked.deltas) < 500 and not asked.late


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("hello", "echo: hello"),
        ("rewrap", "one answer"),
        ("think", "public"),
        ("nested", "from within"),
    ],
)
async def test_the_stream_holds_the_answer_once_and_nothing_else(caller, command, answer):
    asked = await caller.ask(command)
    assert "".join(asked.deltas) == asked.text == answer
    assert "private" not in json.dumps(asked.updates)


async def test_a_model_in_a_subgraph_streams(caller):
    assert (await caller.ask("nested")).deltas[0] == "from "


async def test_models_that_run_together_are_not_mixed(caller):
    passages = "".join((await caller.ask("duet")).deltas).split("\n\n")
    assert sorted(passages) == ["a" * 20, "b" * 20]


async def test_earlier_turns_are_not_streamed_again(caller):
    first = await caller.ask("nested")
    assert "".join((await caller.ask("nested", context=first.context_id)).deltas) == "from within"
