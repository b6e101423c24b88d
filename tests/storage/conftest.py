import pytest

from streamconv.storage.remote import pacing


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pacing, "PAUSES", (0.001,) * 6)
    monkeypatch.setattr(pacing, "_hosts", {})  # another server may get the same port
