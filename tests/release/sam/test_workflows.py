"""A graph as the node of a SAM workflow, which the orchestrator starts."""

import json


def run(gateway, workflow, **arguments):
    """What the orchestrator's model is told, and the workflow's output if there is one."""
    chat = gateway.chat("OrchestratorAgent")
    told = chat.say(f"call workflow_{workflow} {json.dumps(arguments)}").text
    outputs = [name for name in chat.files() if name.startswith(workflow) and "result" in name]
    return told, json.loads(chat.download(outputs[0])) if outputs else None


def test_a_structured_graph_takes_and_returns_data(gateway):
    _, output = run(gateway, "QuoteFlow", item="tea", quantity=4)

    assert output["answer"] == {"label": "4 x tea", "total": 10}


def test_a_messages_graph_takes_and_returns_text(gateway):
    _, output = run(gateway, "ClerkFlow", text="find A17")

    assert output["answer"] == {"text": "Order A17 has shipped."}


def test_invalid_input_fails_the_node_and_names_the_field(gateway):
    told, _ = run(gateway, "QuoteFlow", item="tea", quantity=-1)

    assert "failed" in told
    assert "quantity: Input should be greater than 0" in told


def test_a_question_fails_the_node_instead_of_leaving_it_waiting(gateway):
    told, _ = run(gateway, "ClerkFlow", text="refund B2")

    assert "failed" in told
    assert "A workflow cannot answer the agent's question" in told
