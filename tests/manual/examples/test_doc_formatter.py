from tests.support.openai_server import OpenAIServer

DOCUMENT = "## Summary\nFailover is slow."


async def test_notes_go_to_the_configured_model_and_the_document_streams_back(example, monkeypatch):
    with OpenAIServer(DOCUMENT) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        monkeypatch.setenv("LLM_MODEL_NAME", "small")
        graph = await example("doc_formatter")
        stream = graph.astream({"messages": ["failover 40s"]}, stream_mode="messages")
        pieces = [piece.text async for piece, _ in stream if piece.text]
        state = await graph.ainvoke({"messages": ["shorter"]})

    assert pieces == ["##", " Summary", "\nFailover", " is", " slow."]
    assert [answer.usage_metadata["output_tokens"] for answer in state["messages"][1::2]] == [5, 5]
    assert (server.keys[0], server.requests[0]["model"]) == ("secret", "small")
    instructions, *history = (message["content"] for message in server.requests[1]["messages"])
    assert history == ["failover 40s", DOCUMENT, "shorter"]
    for section in ("Summary", "Technical Details", "Action Items"):
        assert f"## {section}" in instructions
