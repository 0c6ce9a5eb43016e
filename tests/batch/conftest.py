import pytest


@pytest.fixture
def loaded_once(tiny, monkeypatch):
    """Each command gets the session's tiny model, and loads none."""
    monkeypatch.setattr("tokenrail.api.service.Service", lambda **settings: tiny._service)
