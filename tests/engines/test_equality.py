"""In fp32 every engine gives transformers' tokens, whatever the batch, the order and the memory."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import ARCHITECTURES, PACKED, byte_tokenizer, model_of, reference_logprobs, save_model

from tutelage import InputError, Model
from tutelage.engines.choosing import Chooser
from tutelage.engines.native import NativeEngine
from tutelage.engines.requests import Request
from tutelage.engines.scheduler import Scheduler
from tutelage.network import cached, hardware
from tutelage.network.attention import flash, readers
from tutelage.network.forest import Branch
from tutelage.network.packed import PackedNetwork
from tutelage.options import GenerateOptions

TRUNK = "the same start, " * 8 + "and then "  # longer than a block of the cache
PROMPTS = ["a", TRUNK + "one", "long" * 25, TRUNK + "another", "a", TRUNK[:19], *(TRUNK + letter for letter in "xyz")]
ENDS = list(range(1, 260, 5))  # enough of them that answers end at different times
SEARCHES = {
    "greedy": {},
    "penalized": {"repetition_penalty": 1.3, "min_tokens": 6},
    "beams": {"num_beams": 3, "n": 2},
    "penalized beams": {"num_beams": 2, "repetition_penalty": 1.3, "min_tokens": 3},
}


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    folder = cache(lambda name: save_model(name, tmp_path_factory.mktemp(name), eos_token_id=ENDS))
    return lambda name: Model(folder(name), template_type="plain", precision="fp32", device="cpu")


@cache
def expected(name, search):
    network, options = model_of(name, eos_token_id=ENDS), dict(SEARCHES[search])
    tokenizer = byte_tokenizer(network.config.is_encoder_decoder)
    options |= {"num_return_sequences": options.pop("n", 1), "min_new_tokens": options.pop("min_tokens", 0)}

    def answers(prompt):
        rows = network.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, **options)
        rows = rows[:, 1 if network.config.is_encoder_decoder else len(prompt) :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ENDS), None)] for row in rows]

    return list(map(cache(answers), PROMPTS))


def tokens(model, prompts, search, **options):
    found = model.generate(prompts, max_tokens=12, **SEARCHES[search], **options)
    return [[answer.token_ids for answer in answers] for answers in found]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_batch_answers_as_transformers_does_one_prompt_at_a_time(ending, name):
    model = ending(name)  # each search finds the cache as the one before left it
    for search in SEARCHES:
        assert tokens(model, PROMPTS, search) == expected(name, search), search
    assert len({len(row) for search in SEARCHES for rows in expected(name, search) for row in rows}) > 1


@pytest.mark.parametrize("backend", ["transformers", "serial"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "t5", "bart"])
def test_the_options_mean_the_same_on_the_other_back_ends(ending, name, backend):
    model = ending(name)
    for search in ("penalized", "beams"):
        assert tokens(model, PROMPTS[:4], search, backend=backend) == expected(name, search)[:4]
    options = {"temperature": 0.9, "top_p": 0.8, "min_p": 0.05, "n": 2, "seed": 0, "max_tokens": 5}
    assert model.generate(PROMPTS[:3], backend=backend, **options) == model.generate(PROMPTS[:3], **options)


def test_the_built_in_engine_is_refused_where_it_would_be_wrong(tiny):
    with pytest.raises(InputError, match=r"built-in engine cannot run this model.*backend to auto"):
        tiny("mamba").generate("a", backend="native")


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(list(PACKED)),
    search=st.sampled_from(list(SEARCHES)),
    order=st.permutations(range(len(PROMPTS))),
    rows=st.sampled_from([1, 3, 7, 64]),
    slots=st.sampled_from([1, 160, 200, 330]),
    in_a_pass=st.sampled_from([37, 1024]),
)
def test_nor_do_order_batch_and_memory_matter(ending, monkeypatch, name, search, order, rows, slots, in_a_pass):
    monkeypatch.setitem(hardware.SIZES, "cpu", hardware.Sizes(rows, in_a_pass, 2**24))
    monkeypatch.setattr("tutelage.engines.native.spare_tokens", lambda _: slots)
    monkeypatch.setattr("tutelage.engines.scheduler._STEPS_AHEAD", 0)
    found = tokens(ending(name), [PROMPTS[index] for index in order], search)
    assert found == [expected(name, search)[index] for index in order]


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"temperature": 1.0, "seed": 0}])
def test_a_search_that_gave_up_its_memory_goes_on_where_it_was(tiny, monkeypatch, name, options):
    prompts, options = list("abcdef"), options | {"max_tokens": 30, "min_tokens": 30}
    roomy, resumed, admit = tiny(name).generate(prompts, **options), [], Scheduler.admit

    def watched(scheduler):
        searches, placed = admit(scheduler)
        resumed.extend(search for search in searches if search.rows[0].token_ids)
        return searches, placed

    monkeypatch.setattr(Scheduler, "admit", watched)
    monkeypatch.setattr("tutelage.engines.native.spare_tokens", lambda _: 100)
    monkeypatch.setattr("tutelage.engines.scheduler._STEPS_AHEAD", 1)
    model = tiny(name)
    assert model.generate(prompts, **options) == roomy
    assert resumed and model._opened().network.decoder.slots <= 100


def varlen_attn(query, key, value, query_edges, key_edges, most_queries, most_keys, *, scale, window_size, enable_gqa):
    """What torch documents of its CUDA kernel."""
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert query_edges.diff().max() <= most_queries and key_edges.diff().max() <= most_keys
    outputs = []
    for (start, stop), (low, high) in zip(query_edges.unfold(0, 2, 1), key_edges.unfold(0, 2, 1), strict=True):
        behind = torch.arange(high - low - stop + start, high - low)[:, None] - torch.arange(high - low)
        left, right = (size if size >= 0 else most_keys for size in window_size)
        states = (each.transpose(0, 1) for each in (query[start:stop], key[low:high], value[low:high]))
        mask = (behind <= left) & (-behind <= right)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*states, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text", "t5", "bart"])
def test_the_accelerators_steps_of_fixed_shape_agree(ending, monkeypatch, name):
    calls, model = [], ending(name)
    model.generate("a", max_tokens=1)  # the probe's verdict is kept, so it must come first
    model.unload()

    def as_graph(step, *_):
        """Like a CUDA graph, the kernel then sees only the tensors that it was given when recorded."""
        calls.append("recorded")
        return cached_record(step, torch.device("cpu"))

    def kernel(*inputs, **settings):
        out = torch.empty_like(inputs[0])
        readers.launch(lambda: out.copy_(varlen_attn(*inputs, **settings)))
        return out

    cached_record = cached.record
    monkeypatch.setattr(cached, "BlockReader", readers.FixedReader)
    monkeypatch.setattr(cached, "record", as_graph)
    monkeypatch.setattr(cached.CachedDecoder, "record_at", 2)
    monkeypatch.setattr(flash, "_has_kernel", lambda _: True)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    assert tokens(model, PROMPTS, "penalized") == expected(name, "penalized")
    assert bool(calls) == (name not in ("gemma2", "t5"))  # flash attention takes no cap and no bias


@pytest.mark.parametrize("name", PACKED)
def test_the_engine_samples_with_the_trainers_log_probabilities_also_after_an_update(name):
    network, reference = PackedNetwork(model_of(name), torch.float32), model_of(name)
    engine, options = NativeEngine(network), GenerateOptions(temperature=1.0, logprobs=True)
    text = np.arange(4, 40)
    prompt = Branch(np.array([0]), text) if reference.config.is_encoder_decoder else Branch(text)
    for _ in range(2):
        requests = [Request(prompt, length, (length,)) for length in (1, 9, 20, 20)]
        searches = {search for step in engine.run([requests], Chooser(options, ())) for search in step}
        assert len(searches) == 4
        for ((_, answer),) in (search.results for search in searches):
            scored = len(prompt.tokens) + np.arange(len(answer.token_ids))
            whole = Branch(np.append(prompt.tokens, answer.token_ids), prompt.source, scored)
            for found in (network.logprobs([whole]), reference_logprobs(reference, whole)):
                torch.testing.assert_close(found, torch.tensor(answer.logprobs), rtol=0, atol=1e-4)
        for parameter in [*network.model.parameters(), *reference.parameters()]:
            parameter.data.mul_(1.1)
        network.weights_changed()
