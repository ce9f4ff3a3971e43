"""What holds for a folder and for a bucket alike."""

import asyncio
import json

import pytest

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.files import version_of
from solace_agent_mesh_langgraph.tasks import File

NOTE = File("note.txt", "text/plain", b"hello")


async def test_a_written_file_has_sams_layout_and_companion(place):
    stored = await place.open().write(NOTE, "ann", "chat")

    assert stored == File(
        "note.txt", "text/plain", uri="artifact://demo/ann/chat/note.txt?version=0"
    )
    assert place.keys() == {"demo/ann/chat/note.txt/0", "demo/ann/chat/note.txt.metadata.json/0"}
    assert place.get("demo/ann/chat/note.txt/0") == (b"hello", "text/plain")
    companion, mime_type = place.get("demo/ann/chat/note.txt.metadata.json/0")
    facts = json.loads(companion)
    assert mime_type == "application/json"
    assert facts.pop("timestamp_utc") > 1e9
    assert facts == {
        "filename": "note.txt",
        "description": "note.txt",
        "mime_type": "text/plain",
        "size_bytes": 5,
    }


@pytest.mark.parametrize("user", ["ann@example.com", "auth0|1 2", "josé", "50%41", "a?b#c"])
async def test_a_written_file_is_read_back_by_its_uri(place, user):
    artifacts = place.open()
    stored = await artifacts.write(File("Résumé 1.pdf", "application/pdf", b"\0\xff"), user, "c 1")

    file = await artifacts.read(stored.uri, user)
    assert file == File("Resume_1.pdf", "application/pdf", b"\0\xff", stored.uri)


@pytest.mark.parametrize(("version", "expected"), [(2, 2), ("2", 2), ("latest", 10), (None, 10)])
async def test_versions_are_numbers(place, version, expected):
    for number in (2, 9, 10):
        place.put(f"demo/ann/chat/a.txt/{number}", b"%d" % number)

    file = await place.open().read_named("a.txt", version, "ann", "chat")
    assert (int(file.content), version_of(file.uri)) == (expected, expected)


async def test_replicas_never_take_the_same_version(folder):
    files = [File("a.txt", content=b"%d" % number) for number in range(24)]
    stored = await asyncio.gather(*(folder.open().write(file, "ann", "chat") for file in files))

    assert sorted(version_of(file.uri) for file in stored) == list(range(24))
    for file, receipt in zip(files, stored, strict=True):
        assert (await folder.open().read(receipt.uri, "ann")).content == file.content


async def test_a_version_taken_since_the_listing_is_not_overwritten(place, monkeypatch):
    artifacts = place.open()
    place.put("demo/ann/chat/note.txt/0", b"from another replica")
    monkeypatch.setattr(artifacts._storage, "versions", lambda key: [])

    assert version_of((await artifacts.write(NOTE, "ann", "chat")).uri) == 1
    assert place.get("demo/ann/chat/note.txt/0")[0] == b"from another replica"


@pytest.mark.parametrize(
    ("in_uri", "in_store", "name"),
    [
        ("my notes #1?.txt", "chat/my notes #1?.txt", "my notes #1?.txt"),
        ("100%25.txt", "chat/100%25.txt", "100%25.txt"),
        ("a?version=7", "chat/a?version=7", "a?version=7"),
        ("[a]*.txt", "chat/[a]*.txt", "[a]*.txt"),
        ("my%20notes%23.txt", "chat/my notes#.txt", "my notes#.txt"),
        ("9\u202fAM e\u0301.png", "chat/9 AM é.png", "9\u202fAM e\u0301.png"),
        ("%E6%8A%A5%E5%91%8A.txt", "chat/__.txt", "报告.txt"),
        ("user:profile.json", "user/profile.json", "user:profile.json"),
        ("user:profile.json", "user/user:profile.json", "user:profile.json"),
        ("e\u0301.png", "chat/e\u0301.png", "e\u0301.png"),
    ],
)
async def test_names_as_either_sam_spells_them(place, in_uri, in_store, name):
    place.put(f"demo/ann/{in_store}/0")

    file = await place.open().read(f"artifact://SomeAgent/ann/chat/{in_uri}?version=0", "ann")
    assert (file.name, file.mime_type, file.content) == (name, "text/plain", b"content")


@pytest.mark.parametrize(
    "path",
    [
        "bob/chat/secret.txt",
        "ann/../bob/chat/secret.txt",
        "ann/..%2Fbob%2Fchat/secret.txt",
        "ann/chat/..%2F..%2Fbob%2Fchat%2Fsecret.txt",
        "ann/chat/" + "../../bob/chat/secret.txt".translate({46: 0xFF0E, 47: 0xFF0F}),
        "ann/chat/user:..%2F..%2Fbob%2Fchat%2Fsecret.txt",
        "ann%2F..%2Fbob/chat/secret.txt",
        "ann/chat/secret.txt%00",
        "ann/chat/" + "x" * 300,
    ],
)
async def test_a_reference_cannot_reach_another_users_file(place, path):
    place.put("demo/bob/chat/secret.txt/0")
    place.put("demo/ann/chat/own.txt/0")

    with pytest.raises(TaskError, match=r"another user|not in the artifact store"):
        await place.open().read(f"artifact://demo/{path}?version=0", "ann")


@pytest.mark.parametrize("odd", ["", ".", "..", "x/bob", "bob/", "a\0", "a\n", "\ud800", "x" * 256])
async def test_ids_that_are_no_folder_names_are_refused(folder, odd):
    folder.put("demo/bob/chat/secret.txt/0")
    artifacts = folder.open()

    with pytest.raises(TaskError, match="user id"):
        await artifacts.read_named("secret.txt", 0, odd, "chat")
    with pytest.raises(TaskError, match="user id"):
        await artifacts.write(NOTE, odd, "chat")
    with pytest.raises(TaskError, match="context id"):
        await artifacts.write(NOTE, "bob", odd)
    assert folder.keys() == {"demo/bob/chat/secret.txt/0"}


async def test_a_user_id_is_never_respelt_into_anothers(place):
    place.put("demo/jos_/chat/secret.txt/0")

    with pytest.raises(TaskError, match="not in the artifact store"):
        await place.open().read_named("secret.txt", 0, "josé", "chat")
    with pytest.raises(TaskError, match="not ASCII"):
        await place.open().write(NOTE, "josé", "chat", sam2=True)


async def test_the_size_limit(place):
    place.put("demo/ann/chat/a.txt/0", b"x" * 1000)
    place.put("demo/ann/chat/a.txt/1", b"x" * 1001)
    artifacts = place.open(max_bytes=1000)

    assert len((await artifacts.read_named("a.txt", 0, "ann", "chat")).content) == 1000
    with pytest.raises(TaskError, match=r"'a.txt' is larger .* 1,000 bytes \(SAM_MAX_FILE_BYTES"):
        await artifacts.read_named("a.txt", 1, "ann", "chat")


async def test_a_type_that_is_unsafe_in_a_header_is_dropped(place):
    await place.open().write(File("a", "text/plain\r\nX: y", b""), "ann", "chat")

    assert place.get("demo/ann/chat/a/0") == (b"", "application/octet-stream")


async def test_erasing_a_user_reports_and_deletes_only_their_files(place):
    artifacts = place.open("acme/demo")
    await artifacts.write(NOTE, "anna", "chat")
    place.put("demo/ann/bob/chat/of-a-namespace-below.txt/0")
    others = place.keys()
    written = [await artifacts.write(NOTE, "ann", "chat") for _ in range(2)]
    written.append(await artifacts.write(NOTE, "ann", "other", sam2=True))
    place.put("demo/ann/user/up lôad.txt/0")
    uris = [file.uri for file in written] + [
        "artifact://demo/ann/user/up%20l%C3%B4ad.txt?version=0"
    ]
    everything = place.keys()

    assert await artifacts.erase_user("ann", dry_run=True) == uris
    assert place.keys() == everything
    assert await artifacts.erase_user("ann") == uris
    assert place.keys() == others
    assert await artifacts.erase_user("ann") == []
    for odd in ("", "..", "anna/chat"):
        with pytest.raises(TaskError, match="user id"):
            await artifacts.erase_user(odd)
