import pytest

from support.serving import Script, opened, running, save_byte_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Of a model whose chat template knows no tools."""
    save_byte_model(folder := tmp_path_factory.mktemp("plain") / "model")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with running(opened(folder)) as server:
        yield server


@pytest.fixture
def say(server, monkeypatch):
    return Script(server.served.model, monkeypatch)
