import gc
import os
import signal
from functools import cache
from pathlib import Path

import pytest

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with it ignored
_TEST_DATA = os.environ.get("TUTELAGE_TEST_DATA") and Path(os.environ["TUTELAGE_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each `finetune` and `unload` collects garbage, and would go through the libraries' million objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def test_data():
    if not _TEST_DATA:
        pytest.skip("TUTELAGE_TEST_DATA is not set")
    return _TEST_DATA


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUTELAGE_OUTPUT", str(tmp_path / "output"))


@pytest.fixture(autouse=True)
def _no_real_hosts(monkeypatch):
    """Neither a developer's key nor tiktoken's download may reach a host."""

    def offline(_):
        raise OSError("offline")

    monkeypatch.setattr("tiktoken.get_encoding", offline)
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "WANDB_", "MLFLOW_")) or name in ("TUTELAGE_API_KEY", "TUTELAGE_SERVE_KEY"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def parrot_folder(tmp_path_factory):
    from parrot import train

    return train(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The folder of a tiny model of an architecture."""
    from tiny import save_model

    return cache(lambda name: save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def tiny(tiny_folder):
    from tutelage import Model

    def open_model(name="llama", **options):
        return Model(tiny_folder(name), **{"template_type": "plain", "precision": "fp32", "device": "cpu"} | options)

    return open_model
