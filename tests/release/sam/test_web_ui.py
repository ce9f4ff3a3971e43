"""SAM's own Web UI, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

STAY_LOCAL = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def tab(sam, agents):
    """One for all tests, because the UI takes seconds to load."""
    chromium, url = shutil.which("chromium"), sam.gateway.url
    assert chromium, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=STAY_LOCAL).new_page()
        tab.route(lambda address: not address.startswith(f"{url}/"), lambda route: route.abort())
        tab.goto(url, timeout=120_000)
        yield tab


@pytest.fixture
def page(tab):
    """A new chat with Clerk, picked from the list of agents."""
    return new_chat(tab, "Clerk")


def new_chat(tab, agent):
    tab.get_by_role("button", name="Chat", exact=True).click()
    tab.get_by_role("button", name="Start New Chat Session").click()
    tab.get_by_role("combobox").click()
    tab.get_by_role("option", name=agent, exact=True).click()
    return tab


def send(page, text):
    page.get_by_test_id("chat-input").fill(text)
    page.get_by_test_id("sendMessage").click()


def finished_chat(page, last_words):
    """The page's text, once the answer that ends so is complete."""
    expect(page.get_by_role("main")).to_contain_text(last_words)
    expect(page.get_by_test_id("sendMessage")).to_be_visible()
    return page.get_by_role("main").inner_text()


def test_the_agent_has_a_card_on_the_mesh_page(page):
    page.get_by_role("button", name="Agent Mesh").click()

    expect(page.get_by_text("Looks up and refunds orders.").first).to_be_visible()


def test_a_streamed_answer_shows_exactly_once(page):
    send(page, "find A17")

    shown = finished_chat(page, "Order A17 has shipped.")
    assert (shown.count("Order A17"), shown.count("shipped.")) == (1, 1)


def test_an_approval_round_trip(page, clerk):
    send(page, "refund W9")
    question = finished_chat(page, 'Reply "approve"')
    assert question.count('"order": "W9"') == 1
    assert "refunded W9" not in clerk.log

    send(page, "approve")
    assert finished_chat(page, "is refunded.").count("Order W9 is refunded.") == 1


def test_a_failure_shows_its_reason(page):
    send(page, "lose A17")

    shown = finished_chat(page, "It ran into an error")
    assert "could not be completed" not in shown


def test_through_the_proxy_a_question_and_its_answer_show_once(tab):
    page = new_chat(tab, "Proxied")
    send(page, "refund X3")
    assert finished_chat(page, 'Reply "approve"').count('"order": "X3"') == 1

    send(page, "approve")
    assert finished_chat(page, "is refunded.").count("Order X3 is refunded.") == 1


def test_an_upload_reaches_the_agent(page):
    notes = {"name": "my notes.txt", "mimeType": "text/plain", "buffer": b"buy more tea"}
    page.locator("input[type=file]").set_input_files(notes)
    send(page, "read")

    assert 'I got file name="my notes.txt" buy more tea' in finished_chat(page, "/file")


def test_a_returned_file_shows_once_and_downloads(page):
    send(page, "export")
    assert "No description" not in finished_chat(page, "orders.csv")

    with page.expect_download() as download:
        # Fails if there are two.
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == b"order,total\nA17,40\n"


def test_the_activity_view_draws_the_tool_call(page):
    send(page, "find B4")
    finished_chat(page, "Order B4 has shipped.")

    page.get_by_role("button", name="View Activity").click()

    expect(page.get_by_text("find", exact=True)).to_be_visible()
