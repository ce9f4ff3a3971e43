"""An agent's name on the mesh, which is part of topics, of tool names and of storage keys."""

import re
import unicodedata
import zlib

MAX_NAME_BYTES = 100
MAX_TOOL_SUFFIX = 59  # models take tool names of 64 characters, and SAM puts "peer_" first


def mesh_name(name: str) -> str:
    """The name itself if a topic can hold it. Stored conversations depend on the result."""
    if re.fullmatch(r"[\w.-]+", name) and len(name.encode()) <= MAX_NAME_BYTES:
        return name
    words = safe_name(name)
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    is_plain = re.fullmatch(r"[\w\s.,:;!?&/()'\u2019\u2013\u2014-]+", unaccented, re.ASCII)
    if is_plain and 0 < len(words) < MAX_TOOL_SUFFIX:
        return words
    # More than punctuation is lost, and "C++ Tutor" must not take the requests of "C# Tutor".
    return f"{words[:50] or 'agent'}_{zlib.crc32(name.encode()):08x}"


def safe_name(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[\w-]+", plain))[:MAX_TOOL_SUFFIX]
