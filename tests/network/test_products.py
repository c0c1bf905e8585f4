"""The forms that weights take for sampling, and the kernels that serve a decoding step."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import model_of

from tutelage.network import products
from tutelage.network.attention.interface import Scoring
from tutelage.network.attention.padded import PaddedSpans
from tutelage.network.attention.readers import BlockReader
from tutelage.network.forest import Branch, Span
from tutelage.network.packed import PackedNetwork
from tutelage.network.quantization import quantize
from tutelage.network.replay import record

CPU = torch.device("cpu")


def restored(weight, bits):
    quantized = quantize(weight, bits)
    return (quantized.levels * quantized.scales[..., None]).flatten(1)[:, : weight.shape[1]]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    rows=st.sampled_from([1, 2, 5, 6, 7, 70, 140]),
    inputs=st.sampled_from([1, 7, 32, 130, 576]),
    outputs=st.sampled_from([1, 16, 50, 96]),
    form=st.sampled_from(["fp32", "bf16", 8, 4]),
)
def test_every_form_multiplies_by_the_weights_it_stands_for(rows, inputs, outputs, form):
    torch.manual_seed(rows + inputs)
    states, weight, bias = torch.randn(rows, inputs), torch.randn(inputs, outputs).t(), torch.randn(outputs)
    weight, bits = weight.bfloat16().float() if form == "bf16" else weight, form if isinstance(form, int) else None
    expected = states @ (restored(weight, bits) if bits else weight).t() + bias
    forms = [products.prepare_product(weight, bias, torch.float32, bits)]
    if bits:
        forms.append(products._Expanding(weight, bias, torch.float32, bits))
    elif torch.backends.mkldnn.is_available():
        forms.append(products.through_onednn(weight, bias))
    for product in forms:
        torch.testing.assert_close(product(states), expected, rtol=0, atol=(2e-4 if bits else 1e-5) * inputs**0.5)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), (4, 0.1)])
def test_quantizing_loses_what_its_bits_must_and_keeps_zeros(bits, error):
    weight = torch.randn(64, 200, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor([3]), 0)
    assert error / 2 < (restored(weight, bits) - weight).norm() / weight.norm() < error
    assert not restored(weight, bits)[3].any()


def test_integer_products_neither_overflow_nor_hide_an_overflow():
    product = products.prepare_product(torch.ones(16, 4096), None, torch.float32, 8)
    states = torch.tensor([[3e4], [0.0], [torch.nan], [torch.inf]]).repeat(1, 4096)
    found = product(states)[:, 0]
    assert found[:2].tolist() == pytest.approx([3e4 * 4096, 0]) and not found[2:].isfinite().any()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    heads=st.sampled_from([(1, 1), (4, 2), (9, 3), (40, 1)]),
    shared=st.sampled_from([0, 128, 300]),
    own=st.lists(st.integers(1, 140), min_size=1, max_size=20),
    window=st.sampled_from([None, 5, 200, 999]),
    softcap=st.sampled_from([None, 2.0]),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_step_attends_as_the_plain_kernel_does(heads, shared, own, window, softcap, biased, dtype):
    torch.manual_seed(len(own))
    slots = np.random.default_rng(0).permutation(shared + sum(own))
    trunk, *tails = np.split(slots, np.cumsum([shared, *own])[:-1])
    paths = [np.append(trunk[: shared if row % 4 else shared // 2], tail) for row, tail in enumerate(tails)]
    query, keys, values = (
        torch.randn(n, count, 64).to(dtype) for n, count in [(len(own), heads[0]), *[(len(slots), heads[1])] * 2]
    )
    table = torch.randn(heads[0], 2049)
    scoring = Scoring(
        0.2, softcap, window, 0.0, (lambda far: table[:, 1024 - far : 1025 + far].clone()) if biased else None
    )
    plain = PaddedSpans([Span(row, row + 1, path) for row, path in enumerate(paths)], True, CPU)
    expected = plain.attend(query.float(), keys.float(), values.float(), scoring)

    last, reader = torch.tensor([path[-1] for path in paths]), BlockReader(True, CPU)
    reader.load(paths)
    cached = [states.index_fill(0, last, torch.nan) for states in (keys, values)]
    found = reader.attend(None, query, [keys[last], values[last]], cached, scoring)
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=2e-5 if dtype == torch.float32 else 2e-2)


def test_a_replay_follows_its_inputs_and_a_step_that_decides_gets_none():
    inputs, product = torch.randn(2, 16), products.prepare_product(torch.randn(5, 16), None, torch.float32, None)

    def step():
        return (product(inputs.t().contiguous().t()).relu_() + inputs[:, :5]).max(1).values

    first, again = record(step, CPU)
    before = first.clone()
    inputs.normal_()
    assert torch.equal(again(), step()) and not torch.equal(again(), before)
    assert record(lambda: inputs * 2 if inputs.sum() > 0 else inputs, CPU)[1] is None
    assert record(lambda: inputs[inputs > 0], CPU)[1] is None


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_heads_as_wide_as_real_ones_take_the_compiled_rotation(name):

    reference, network = model_of(name, head_dim=64), PackedNetwork(model_of(name, head_dim=64), torch.float32)
    tokens = np.arange(4, 30)
    expected = reference(torch.tensor(tokens)[None]).logits[0, -2].log_softmax(0)[tokens[-1]]
    found = network.logprobs([Branch(tokens, None, np.array([len(tokens) - 1]))])[0]
    (expected + found).backward()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    for theirs, ours in zip(reference.parameters(), network.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-4)
