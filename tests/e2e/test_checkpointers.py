"""A graph's own checkpointer is used, even one with no async methods."""

import pytest


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_history_and_questions_outlive_the_process(site, mesh, tmp_path, request, kind):
    env = {"SQLITE_FILE": tmp_path / "threads.db"}
    if kind == "postgres":
        env = {"OWN_DATABASE": request.getfixturevalue("postgres_server").new_database()}
    first = site.start(f"tester.py:with_{kind}", **env)
    context = (await mesh.ask("one")).context_id
    assert (await mesh.ask("ask", context=context)).state == "input-required"
    assert first.stop() == 0

    site.start(f"tester.py:with_{kind}", **env)
    assert (await mesh.ask("history", context=context, user="eve")).text == "[]"
    assert (await mesh.ask("Lyon", context=context)).text == 'got "Lyon"'
    aside = await (await mesh.delegate("history", context=context)).ended()
    assert aside.text.startswith('["one", "echo: one", "ask"')
    await mesh.session_event("deleted", session_id=context, user_id="ada")
    assert (await (await mesh.delegate("history", context=context)).ended()).text == "[]"
