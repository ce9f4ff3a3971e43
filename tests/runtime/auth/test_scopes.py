import pytest

from solace_agent_mesh_langgraph.auth.scopes import covers, to_call


@pytest.mark.parametrize(
    ("granted", "covered", "uncovered"),
    [
        ("*", "anything agent:a:b", ""),
        ("chat", "chat", "Chat chat:x * cha"),
        (
            "agent:*:invoke",
            "agent:Billing:invoke agent:a/b:invoke",
            "workflow:x:invoke agent:a:b:invoke",
        ),
        ("agent:*", "agent:Billing:invoke agent", "tool:x agents"),
        ("agent:Bill*:invoke", "agent:Billing:invoke", "agent:billing:invoke agent:Bill/x:invoke"),
        ("agent:_:invoke", "agent:Billing:invoke", "agent:Billing:delete"),
        ("agent:_", "agent:_", "agent:Billing"),
        ("agent:[AB]?:invoke", "agent:[AB]?:invoke", "agent:A1:invoke"),
        ("a:b:*", "a:b a:b:c:d", "a"),
    ],
)
def test_what_a_scope_covers(granted, covered, uncovered):
    candidates = f"{covered} {uncovered}".split()
    assert [each for each in candidates if covers(granted, each)] == covered.split()


def test_the_scope_of_a_peer_that_the_platform_deployed():
    uuid = "0198c0de-0000-7000-8000-00000000abcd"
    name = "workflow_" + uuid.replace("-", "_")
    assert to_call(name, is_workflow=False) == [f"workflow:{uuid}:invoke"]
