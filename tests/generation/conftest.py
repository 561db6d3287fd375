import pytest

from fxlathe.generation.request import Request


@pytest.fixture
def no_drafts(monkeypatch):
    """For a test that counts steps."""
    monkeypatch.setattr(Request, "drafter", lambda *_: None)
