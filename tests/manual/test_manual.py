"""The manual agrees with the code, its links lead somewhere, and its examples run."""

import pkgutil
import re
from importlib import import_module

import pytest
from pydantic import SecretStr

from solace_agent_mesh_langgraph import settings
from solace_agent_mesh_langgraph.settings.group import Group, is_secret, variables
from tests.manual.pages import blocks, shell
from tests.support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]


def fields():
    for module in pkgutil.iter_modules(settings.__path__):
        import_module(f"{settings.__name__}.{module.name}")
    ours = (g for g in Group.__subclasses__() if g.__module__.startswith(settings.__name__))
    return [field for group in ours for field in group.model_fields.values()]


def as_written(default):
    if isinstance(default, SecretStr):
        return default.get_secret_value()
    if isinstance(default, tuple | frozenset):
        return ",".join(default)
    return (
        str(default).lower()
        if isinstance(default, bool)
        else ""
        if default is None
        else str(default)
    )


def test_the_settings_page_lists_every_variable_with_its_default():
    rows = re.findall(
        r"^\| (`.*?`)( †)? \|(.*?)\|", (ROOT / "docs/reference/settings.md").read_text(), re.M
    )
    listed = {
        tuple(re.findall(r"\w+", names)): (bool(secret), default.strip(" `"))
        for names, secret, default in rows
    }
    assert listed == {tuple(variables(f)): (is_secret(f), as_written(f.default)) for f in fields()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_variables_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    if page.name == "CHANGELOG.md":  # it also names the variables that are gone
        return
    known = {name for field in fields() for name in variables(field)} | {"SAM_NORMALIZE_ENV"}
    for name in set(re.findall(r"\b(?:SAM|AGENT|SOLACE)_[A-Z_]*[A-Z]\b", text)):
        is_known = re.sub("_(FILE|VAR)$", "", name) in known  # `sam eval` adds _VAR
        assert is_known or name in known | {"SAM_VENV", "SAM_DATA_DIR"}


def test_the_readmes_examples(tmp_path):
    [commands], [agent] = blocks("README.md", "sh"), blocks("README.md", "python")
    assert "You said: Hello" in shell(commands, tmp_path)
    (tmp_path / "my-agent/agent.py").write_text(agent)
    chat = shell(r"printf 'order 7\nyes\n' | sam-langgraph dev my-agent", tmp_path)
    assert "Refund order 7?" in chat and "Refunded." in chat
