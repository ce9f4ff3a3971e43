"""Files between SAM and a LangGraph agent, both ways."""

ORDERS = b"order,total\nA17,40\n"


def test_uploads_reach_the_model_as_content_blocks(gateway):
    chat = gateway.chat("Clerk")
    notes = chat.upload("my notes #1.txt", "Grüße".encode())
    photo = chat.upload("photo.png", b"\x89PNG\0\xff", "image/png")

    reply = chat.say("read", notes, photo)

    assert reply.text == 'I got file name="my notes #1.txt" Grüße /file; image of 6 bytes'


def test_a_file_named_by_a_calling_agent_is_read_in_its_latest_version(gateway):
    chat = gateway.chat("OrchestratorAgent")
    chat.upload("notes.txt", b"draft")
    chat.upload("notes.txt", b"final")

    reply = chat.say("share Clerk notes.txt: read")

    assert reply.text == 'I got file name="notes.txt" final /file'


def test_a_returned_file_is_in_the_chat_and_the_file_list(gateway):
    chat = gateway.chat("Clerk")
    reply = chat.say("export")

    assert reply.files == {"orders.csv": ORDERS}
    assert chat.files()["orders.csv"]["size"] == len(ORDERS)
    assert chat.download("orders.csv") == ORDERS


def test_a_calling_agents_model_learns_of_a_returned_file(gateway):
    chat = gateway.chat("OrchestratorAgent")
    told = chat.say("ask Clerk: export").text

    assert told.endswith("Here are the orders.")
    assert "orders.csv" in told and "text/csv" in told
    assert chat.download("orders.csv") == ORDERS


def test_a_tool_reads_an_earlier_upload_and_returns_files(gateway):
    chat = gateway.chat("Clerk")
    chat.say("read", chat.upload("my notes.txt", b"hello"))

    reply = chat.say("shout my notes.txt")

    assert set(reply.files.values()) == {"北京.txtHELLO".encode(), "上海.txtHELLO".encode()}
    assert reply.files.keys() <= chat.files().keys()
    assert chat.say("shout 北京.txt").text == "I had my notes.txt, 北京.txt, 上海.txt."
