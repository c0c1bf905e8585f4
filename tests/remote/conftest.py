import pytest
from openai_double import KEY, OpenAiDouble


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("tutelage.remote.traffic.BACKOFF", lambda _: 0.001)
    monkeypatch.setattr("tutelage.remote.batches.FIRST_POLL", 0.001)


@pytest.fixture
def server(monkeypatch, no_waiting):
    """In the place of OpenAI."""
    with OpenAiDouble() as double:
        monkeypatch.setattr("tutelage.remote.connection.OPENAI_URL", double.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield double


@pytest.fixture
def gpt(server):
    from tutelage import Model

    return Model("openai:gpt-4-turbo")
