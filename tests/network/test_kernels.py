"""The compiled kernels against plain torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tutelage.network import gated, head
from tutelage.network.attention import tiled
from tutelage.network.attention.interface import Scoring
from tutelage.network.attention.padded import PaddedSpans
from tutelage.network.forest import Branch, Forest


def with_gradients(function, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    gradients = torch.autograd.grad(output, inputs, weights, materialize_grads=True)
    return [tensor.float() for tensor in (output, *gradients)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 70), st.integers(1, 50)), min_size=1, max_size=4),
    kind=st.sampled_from(["decoder", "encoder", "cross"]),
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2)]),
    widths=st.sampled_from([(8, 8), (32, 32), (80, 80), (48, 32)]),
    window=st.sampled_from([None, 1, 7, 33]),
    softcap=st.sampled_from([None, 2.0]),
    biased=st.booleans(),
    threads=st.sampled_from([1, 2, 13]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_agrees_with_the_reference(shapes, kind, heads, widths, window, softcap, biased, threads, dtype):
    torch.manual_seed(0)
    forest = Forest(
        [
            Branch(
                np.append(np.zeros(shared, int), np.full(own, row + 1)),
                None if kind == "decoder" else np.arange(source),
            )
            for row, (shared, own, source) in enumerate(shapes)
        ]
    )
    spans = {"decoder": forest.decoder.spans, "encoder": forest.encoder.spans, "cross": forest.cross}[kind]
    keys = forest.encoder.size or forest.decoder.size
    sizes = [(spans[-1].stop, heads[0], widths[0]), (keys, heads[1], widths[0]), (keys, heads[1], widths[1])]
    inputs = [torch.randn(size).to(dtype) for size in [*sizes, (heads[0], 401)]]

    def through(kernel):
        def attend(query, key, value, table):
            bias = (
                (lambda reach: table[:, 200 - reach : 201 + reach].contiguous()) if biased and kind != "cross" else None
            )
            return kernel.attend(query, key, value, Scoring(0.2, softcap, window, bias=bias))

        return attend

    expected = with_gradients(through(PaddedSpans(spans, kind == "decoder", "cpu")), [each.float() for each in inputs])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "share_threads", lambda: threads)
        found = with_gradients(through(tiled.TiledSpans(spans, kind == "decoder")), inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4 if dtype == torch.float32 else 2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("curve", [0, 1])
def test_gating_agrees_with_torch_far_into_the_tails(curve, dtype):
    torch.manual_seed(0)
    activation = [functional.silu, lambda x: functional.gelu(x, approximate="tanh")][curve]
    inputs = [(torch.randn(9, 64) * torch.logspace(-3, 4, 9)[:, None]).to(dtype), torch.randn(9, 64).to(dtype)]
    expected = with_gradients(lambda gate, up: activation(gate) * up, [each.double() for each in inputs])
    found = with_gradients(lambda gate, up: gated._Gating.apply(gated._CURVES[curve], gate, up), inputs)
    torch.testing.assert_close(found, expected, atol=5e-6, rtol=1e-5 if dtype == torch.float32 else 2**-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_passed_on_and_not_hidden(dtype):
    states = torch.ones(3, 1, 32, dtype=dtype)
    poisoned = states.clone()
    poisoned[1] = torch.nan
    spans = tiled.TiledSpans(Forest([Branch(np.arange(3))]).decoder.spans, True)
    assert spans.attend(states, poisoned, states, Scoring(1.0)).isnan().any(-1).flatten().tolist() == [
        False,
        True,
        True,
    ]
    assert gated._product(gated._CURVES[0], poisoned[:, 0], states[:, 0]).isnan().all(-1).tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("words", [5, 16, 32, 33, 1030, 50257])
def test_the_loss_kernel_equals_cross_entropy(words, dtype):
    torch.manual_seed(0)
    logits, targets = (9 * torch.randn(7, words)).to(dtype), torch.randint(words, (7,))
    logits[0, -1], logits[1, 0], targets[2], targets[1] = 300, -torch.inf, words - 1, 1
    found = with_gradients(lambda each: head.logprobs_of(each * 1, targets, 1), [logits])
    expected = with_gradients(
        lambda each: -functional.cross_entropy(each.double(), targets, reduction="none"), [logits]
    )
    torch.testing.assert_close(found, expected, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=1e-5)
