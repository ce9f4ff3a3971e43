from tests.runtime.storage.conftest import open_store, url  # noqa: F401
