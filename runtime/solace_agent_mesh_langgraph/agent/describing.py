"""Finds words for an agent that has no card. Other agents choose it by them."""

import tomllib
from textwrap import shorten

from .project import Project

MAX_CHARACTERS = 1000
_PLACEHOLDER = "Add your description here"  # from `uv init`


def describe(project: Project, docstring: str | None) -> str:
    """`docstring` is that of the graph's module."""
    of_package, of_module = _package_description(project), first_paragraph(docstring or "")
    if len(project.graphs) > 1:  # the package's would make them all sound alike
        return of_module or of_package
    return of_package or of_module


def first_paragraph(text: str) -> str:
    return shorten(text.strip().split("\n\n")[0], MAX_CHARACTERS, placeholder="…")


def _package_description(project: Project) -> str:
    try:
        content = tomllib.loads((project.directory / "pyproject.toml").read_text("utf-8-sig"))
    except (OSError, ValueError):  # the agent runs without that file, so it must not stop it
        return ""
    match content:
        case {"project": {"description": str(text)}} | {
            "tool": {"poetry": {"description": str(text)}}
        } if text != _PLACEHOLDER:
            return first_paragraph(text)
    return ""
