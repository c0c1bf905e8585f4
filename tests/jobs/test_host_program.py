"""Sampling inside a program that has threads, processes and torch settings of its own."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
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


@contextmanager
def bf16_by_default():
    torch.set_default_dtype(torch.bfloat16)  # transformers also does this, while it loads such a model
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), bf16_by_default])
@pytest.mark.parametrize("name", ["llama", "t5", "gpt_neo"])
def test_the_callers_modes_change_nothing_then_or_later(tiny, monkeypatch, name, mode):
    def results(model):
        return model.generate(["abc", "d"], num_beams=2, logprobs=True, **OPTIONS), model.logprobs("abc", "def")

    expected, model = results(tiny(name)), tiny(name)
    monkeypatch.setattr("tutelage.network.probe._verdicts", {})
    with mode():
        assert results(model) == expected
    assert model.generate("other", **OPTIONS) == tiny(name).generate("other", **OPTIONS)


def test_a_model_in_use_can_be_sent_to_another_process(tiny):
    model = tiny()
    expected = model.generate("abc", **OPTIONS)
    assert pickle.loads(pickle.dumps(model)).generate("abc", **OPTIONS) == expected
