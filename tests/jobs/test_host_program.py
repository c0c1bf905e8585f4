"""Sampling inside a program that has threads, processes and torch settings of its own."""

from concurrent.futures import ThreadPoolExecutor

from transformers.utils import logging

from tutelage.network.loading import Loader

OPTIONS = {"max_tokens": 10, "min_tokens": 10}


def test_threads_load_each_model_once_and_leave_transformers_as_it_was(tiny, monkeypatch):
    models, verbosity = [tiny(name) for name in ("llama", "qwen3", "t5")], logging.get_verbosity()
    loads, load = [], Loader.sampling_network
    with monkeypatch.context() as patch, ThreadPoolExecutor(9) as pool:
        patch.setattr(Loader, "sampling_network", lambda *given: loads.append(1) or load(*given))
        found = list(pool.map(lambda model: model.generate("abc", **OPTIONS), models * 3))
    assert len(loads) == 3 and logging.get_verbosity() == verbosity
    assert found == [tiny(name).generate("abc", **OPTIONS) for name in ("llama", "qwen3", "t5")] * 3
