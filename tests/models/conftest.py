import pytest

import tokenrail
from tests.models.mock_server import MockServer


@pytest.fixture(autouse=True)
def no_ambient_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "TOKENRAIL_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def mock(monkeypatch):
    """Start a scripted server. Back-off is short meanwhile."""
    monkeypatch.setattr("tokenrail.models.remote.connection._WAIT_AFTER_JUNK", 0)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.002)
    servers = []

    def start(*arguments, **options):
        servers.append(MockServer(*arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def served(mock):
    """A scripted server, and an `LLM` that it serves."""

    def start(script, owner="someone", **settings):
        server = mock(script, owner)
        return server, tokenrail.LLM("m", base_url=server.url, **settings)

    return start
