"""Moves a request's files out of SAM's store, and a reply's into it.

A node of a SAM workflow gets its input and gives its output as such files, in JSON.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import jsontext
from ..errors import TaskError
from ..files import NO_STORE, Artifacts, is_stored, named_files, version_of
from ..files.names import safe_name, with_suffix
from ..tasks import Content, File, Outcome, Request

log = logging.getLogger(__name__)

# SAM takes 10,000,000 bytes; the rest is for the envelope.
MAX_REPLY_BYTES = 9_900_000
MAX_FILES = 100


@dataclass(frozen=True)
class Attachments:
    artifacts: Artifacts | None
    request: Request

    async def fetch(self, content: Content, make_room: Callable[[int], Awaitable[None]]) -> Content:
        """Reads the files that are in SAM's store. Any other URI from a caller is not fetched."""
        user, context = self.request.user_id, self.request.context_id
        named = named_files(self.request)
        if len(content.files) + len(named) > MAX_FILES:
            raise TaskError(f"A message can carry up to {MAX_FILES} files.")
        sizes = [await self._store.size(str(f.uri), user) for f in content.files if is_stored(f)]
        sizes += [await self._store.size_named(*each, user, context) for each in named.items()]
        if sizes:
            await make_room(sum(sizes))
        files = [
            await self._store.read(str(file.uri), user) if is_stored(file) else file
            for file in content.files
        ]
        for name, version in named.items():
            files.append(await self._store.read_named(name, version, user, context))
        return replace(content, files=files)

    async def pack(self, outcome: Outcome) -> Outcome:
        """Saves the answer's files, and the answer itself if it is too large for a message."""
        content = outcome.content
        if self.artifacts and content.files:
            saved = [await self._save(file) for file in _kept_apart(content.files)]
            content = replace(content, files=saved)
        elif any(file.content is not None for file in content.files):
            log.warning(
                "The answer has a file, which SAM 1.28's Web UI cannot open unless the agent puts "
                "it in SAM's artifact store. Set SAM_ARTIFACT_DIR or SAM_ARTIFACT_BUCKET."
            )
        if _size(content, outcome) > MAX_REPLY_BYTES:
            content = await self._as_files(content)
            if _size(content, outcome) > MAX_REPLY_BYTES:
                raise TaskError("The agent's question is too large for a message on the mesh.")
        return replace(outcome, content=content)

    async def pack_for_workflow(self, outcome: Outcome) -> Outcome:
        """As `pack`, but with the answer as the node's output file."""
        route, content = self.request.route, outcome.content
        if outcome.state == "input-required" and not route["forms"]:
            raise TaskError(f"A workflow cannot answer the agent's question:\n\n{content.text}")
        if outcome.state != "completed":
            return outcome
        value = _node_output(content, route["node"]["has_schema"])
        if self.artifacts is None and route["sam2"]:  # SAM 2 takes the output inline
            return await self.pack(replace(outcome, content=replace(content, data=[value])))
        file = File(route["node"]["output_name"], "application/json", jsontext.encode(value))
        saved = await self._save(file)
        result = {
            "type": "structured_invocation_result",
            "status": "success",
            "output_artifact_ref": {"name": saved.name, "version": version_of(str(saved.uri))},
        }
        packed = await self.pack(replace(outcome, content=replace(content, data=[])))
        content = replace(packed.content, data=[result], files=[saved, *packed.content.files])
        return replace(packed, content=content)

    async def _save(self, file: File) -> File:
        if file.content is None:
            return file
        request = self.request
        return await self._store.write(
            file, request.user_id, request.context_id, sam2=request.route["sam2"]
        )

    async def _as_files(self, content: Content) -> Content:
        if not self.artifacts:
            raise TaskError(
                f"The answer is larger than the {MAX_REPLY_BYTES:,} bytes that a message can hold. "
                "Set SAM_ARTIFACT_DIR or SAM_ARTIFACT_BUCKET, and it is returned as a file."
            )
        files = [File("answer.md", "text/markdown", content.text.encode(errors="replace"))]
        files += [File("answer.json", "application/json", jsontext.encode(d)) for d in content.data]
        saved = [await self._save(file) for file in files]
        note = f"The answer is too long for a message, so it is in the file {saved[0].name}."
        return Content(note, [], saved + content.files)

    @property
    def _store(self) -> Artifacts:
        if self.artifacts is None:
            raise TaskError(NO_STORE)
        return self.artifacts


def _kept_apart(files: list[File]) -> Iterator[File]:
    """Numbers a file whose name the store would spell like another's, as "a b" and "a_b"."""
    owners: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        is_own = owners.setdefault(safe_name(file.name), file.name) == file.name
        yield file if is_own else replace(file, name=with_suffix(file.name, number))


def _size(content: Content, outcome: Outcome) -> int:
    inline = sum(len(file.content or b"") * 4 // 3 + 500 for file in content.files)
    questions = [question.value for question in outcome.questions]
    return inline + len(jsontext.encode([content.text, content.data, questions]))


def node_input(content: Content, *, takes_messages: bool) -> Content:
    """A graph that `takes_messages` gets no data whose only key is `text`: that is its message."""
    content = _with_input_file(content)
    match content.data:
        case [{"text": _, **others}] if takes_messages and not others:
            return replace(content, data=[])
    return content


def _with_input_file(content: Content) -> Content:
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


def _node_output(content: Content, has_schema: bool) -> Any:
    if content.data:
        return content.data[0]
    value = jsontext.json_or_text(content.text) if has_schema else None
    return value if isinstance(value, dict) else {"text": content.text}
