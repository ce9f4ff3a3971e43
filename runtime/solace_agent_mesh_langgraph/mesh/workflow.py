"""Lets the agent be a node of a SAM workflow, whose input and output are JSON files."""

from dataclasses import replace
from typing import Any

from .. import jsontext
from ..errors import TaskError
from ..files import version_of
from ..tasks import Content, File, Outcome
from .attachments import Attachments


def node_input(content: Content) -> Content:
    """The input file becomes data. If it holds only `text`, that is also the message."""
    source = next((f for f in content.files if f.mime_type == "application/json"), None)
    if source is None or source.content is None:
        return content
    try:
        value = jsontext.parse(source.content)
    except ValueError as error:
        raise TaskError(f"The node's input is not valid JSON: {error}.") from None
    files = [file for file in content.files if file is not source]
    match value:
        case {"text": str(text), **others} if not others:
            return Content("\n\n".join(filter(None, (content.text, text))), [value], files)
    return Content(content.text, [value, *content.data], files)


async def node_output(outcome: Outcome, attachments: Attachments) -> Outcome:
    route, content = attachments.request.route, outcome.content
    if outcome.state == "input-required" and not route["forms"]:
        raise TaskError(f"A workflow cannot answer the agent's question:\n\n{content.text}")
    if outcome.state != "completed":
        return outcome
    value = _output(content, route["node"]["has_schema"])
    if attachments.artifacts is None and route["sam2"]:  # SAM 2 takes the output inline
        return await attachments.pack(replace(outcome, content=replace(content, data=[value])))
    file = File(route["node"]["output_name"], "application/json", jsontext.encode(value))
    saved = await attachments.save(file)
    result = {
        "type": "structured_invocation_result",
        "status": "success",
        "output_artifact_ref": {"name": saved.name, "version": version_of(str(saved.uri))},
    }
    packed = await attachments.pack(replace(outcome, content=replace(content, data=[])))
    content = replace(packed.content, data=[result], files=[saved, *packed.content.files])
    return replace(packed, content=content)


def _output(content: Content, has_schema: bool) -> Any:
    if content.data:
        return content.data[0]
    value = jsontext.json_or_text(content.text) if has_schema else None
    return value if isinstance(value, dict) else {"text": content.text}
