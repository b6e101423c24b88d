import pytest

from streamconv.storage.remote import retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.001,) * 6)
    monkeypatch.setattr(retries, "_hosts", {})  # another server may get the same port
