"""Sampled frequencies fit the exact distribution."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import byte_tokenizer, model_of
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tutelage.engines.sampling import _draw, sample
from tutelage.options import GenerateOptions


def exact(logits, temperature, top_k=None, top_p=1.0, min_p=None):
    scores = logits[None].double() / temperature
    for cut in (TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p or 0)):
        scores = cut(None, scores)
    return scores[0].softmax(0).numpy()


def p_value(counts, wanted):
    """Of Pearson's chi-squared test."""
    statistic = sum((count - mean) ** 2 / mean for count, mean in zip(counts, wanted, strict=True))
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), torch.tensor(statistic / 2))


def assert_fits(tokens, chances):
    counts, wanted = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    common, rare = wanted >= 5, (wanted < 5) & (wanted > 0)
    found, wanted = ([*each[common], *[each[rare].sum()] * int(rare.any())] for each in (counts, wanted))
    assert len(found) == 1 or p_value(found, wanted) > 1e-4


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    seed=st.integers(0, 99),
    size=st.sampled_from([6, 256, 700]),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    top_k=st.sampled_from([None, 1, 5, 9999]),
    top_p=st.sampled_from([0.05, 0.61, 0.93, 1.0]),
    min_p=st.sampled_from([None, 0.1]),
)
def test_draws_follow_the_cut_distribution(seed, size, **cuts):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(0, 2, size), dtype=torch.float32)
    assert_fits(sample(logits.repeat(4000, 1), [random] * 4000, GenerateOptions(**cuts)).numpy(), exact(logits, **cuts))


@pytest.mark.parametrize("edge", [0.0, 1 - 2**-24, 1.0])
def test_no_random_number_draws_a_token_without_weight(edge):
    weights = torch.zeros(1, 700)
    weights[0, [300, 301, 520]] = torch.tensor([0.1, 0.7, 0.2])
    assert _draw(weights, torch.full((1, 2), edge)).item() in (300, 301, 520)


def test_whole_answers_follow_it_too(tiny):
    cuts, network, prompt = (
        {"temperature": 0.7, "top_k": 6, "top_p": 0.9},
        model_of("llama"),
        byte_tokenizer().encode("abc"),
    )

    def chances(tokens):
        return exact(network(torch.tensor([tokens])).logits[0, -1].detach(), **cuts)

    wanted = {
        (first, second): chance * then
        for first, chance in enumerate(chances(prompt))
        if chance
        for second, then in enumerate(chances([*prompt, first]))
        if then
    }
    (answers,) = tiny().generate("abc", n=3000, max_tokens=2, seed=0, **cuts)
    counts = Counter(tuple(answer.token_ids) for answer in answers)
    assert counts.keys() <= wanted.keys()
    assert p_value([counts[pair] for pair in wanted], [3000 * chance for chance in wanted.values()]) > 1e-4
