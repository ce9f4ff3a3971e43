import os

import pytest

from solace_agent_mesh_langgraph.errors import TaskError
from solace_agent_mesh_langgraph.tasks import File

NOTE = File("note.txt", "text/plain", b"hello")


@pytest.mark.parametrize("namespace", ["dev", "dev/", "acme/dev", "acme/dev/"])
@pytest.mark.parametrize("root", ["dev/", "", "artifacts/dev/"])
async def test_the_layout_that_sam_uses_is_followed(folder, namespace, root):
    folder.put(f"{root}ann/chat/upload.txt/0")
    artifacts = folder.open(namespace)

    assert (await artifacts.read_named("upload.txt", 0, "ann", "chat")).content == b"content"
    await artifacts.write(NOTE, "ann", "new-chat")
    assert folder.get(f"{root}ann/new-chat/note.txt/0") == (b"hello", "text/plain")


@pytest.mark.parametrize(
    ("namespace", "sam2", "root"),
    [("acme/dev", False, "dev/"), ("acme/dev/", False, ""), ("dev/", True, "artifacts/dev/")],
)
async def test_an_empty_folder_gets_the_callers_layout(folder, namespace, sam2, root):
    await folder.open(namespace).write(NOTE, "ann", "chat", sam2=sam2)

    assert folder.get(f"{root}ann/chat/note.txt/0") == (b"hello", "text/plain")


async def test_a_user_named_like_the_namespace_gets_a_folder_of_their_own(folder):
    folder.put("demo/bob/chat/secret.txt/0")

    await folder.open().write(NOTE, "demo", "bob")
    assert folder.get("demo/demo/bob/note.txt/0") == (b"hello", "text/plain")


@pytest.mark.parametrize("link", ["ann", "ann/chat", "ann/chat/note.txt", "ann/chat/note.txt/0"])
async def test_links_are_not_followed(folder, link):
    folder.put("demo/bob/chat/note.txt/0")
    path = folder.base / "demo" / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(folder.base / "demo" / link.replace("ann", "bob"))

    with pytest.raises(TaskError, match="could not be read") as refusal:
        await folder.open().read_named("note.txt", 0, "ann", "chat")
    assert str(folder.base) not in str(refusal.value)


async def test_nothing_is_written_through_a_link(folder, tmp_path, caplog):
    (outside := tmp_path / "outside").mkdir()
    (folder.base / "demo").symlink_to(outside)

    with pytest.raises(TaskError, match="could not be saved"):
        await folder.open().write(NOTE, "ann", "chat")
    assert not list(outside.iterdir())
    assert "symbolic link" in caplog.text


async def test_the_store_itself_can_be_a_link(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder.base)

    await folder.open(directory=tmp_path / "link").write(NOTE, "ann", "chat")
    assert folder.get("demo/ann/chat/note.txt/0") == (b"hello", "text/plain")


async def test_a_half_written_version_is_neither_read_nor_reused(folder):
    folder.put("demo/ann/chat/note.txt/0")
    (folder.base / "demo/ann/chat/note.txt/1").write_bytes(b"con")

    assert (await folder.open().read_named("note.txt", None, "ann", "chat")).content == b"content"
    assert (await folder.open().write(NOTE, "ann", "chat")).uri.endswith("?version=2")


@pytest.mark.parametrize("meta", ["", "[]", "{}"])
async def test_a_damaged_meta_file_is_a_task_error(folder, meta):
    folder.put("demo/ann/chat/a/0")
    (folder.base / "demo/ann/chat/a/0.meta").write_text(meta)

    with pytest.raises(TaskError, match="could not be read"):
        await folder.open().read_named("a", 0, "ann", "chat")


@pytest.mark.parametrize(("store", "expected"), [(0o700, 0o755), (0o777, 0o777), (0o770, 0o775)])
async def test_sam_can_use_what_is_written_under_any_umask(folder, store, expected):
    folder.base.chmod(store)
    umask = os.umask(0o077)
    try:
        await folder.open().write(NOTE, "ann", "chat")
    finally:
        os.umask(umask)

    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in folder.base.rglob("*")}
    assert modes == {(True, expected), (False, 0o644)}


async def test_erasing_leaves_no_name_behind_and_follows_no_link(folder):
    folder.put("demo/bob/chat/secret.txt/0")
    await folder.open().write(NOTE, "ann", "chat")
    (folder.base / "demo/ann/chat/note.txt/.draft").write_bytes(b"half")
    (folder.base / "demo/ann/chat/note.txt/1").symlink_to(
        folder.base / "demo/bob/chat/secret.txt/0"
    )
    (folder.base / "demo/eve").mkdir()
    (folder.base / "demo/eve/chat").symlink_to(folder.base / "demo/bob/chat")

    for user in ("ann", "eve", "demo"):
        await folder.open().erase_user(user)
    assert not (folder.base / "demo/ann").exists()
    assert folder.get("demo/bob/chat/secret.txt/0") == (b"content", "text/plain")
