"""A forest gives what plain transformers gives for each sequence alone."""

import pytest
import torch
from tiny import ARCHITECTURES, PACKED, PLAIN, POSITIONS, branching_batch, config_of, model_of, reference_logprobs

from tutelage.network import hardware
from tutelage.network.attention import spans
from tutelage.network.layers import RmsNorm
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork
from tutelage.network.probe import why_unpackable


def network_of(name, dtype=torch.float32):
    return (PackedNetwork if name in PACKED else PlainNetwork)(model_of(name), dtype)


def assert_matches_transformers(name, network):
    reference = model_of(name)
    branches = branching_batch(reference.config.is_encoder_decoder)
    assert network.footprint(branches) > POSITIONS
    expected = torch.cat([reference_logprobs(reference, branch) for branch in branches])
    found = network.logprobs(branches)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-5)
    weights = torch.linspace(0.5, 1.5, len(found))
    (expected @ weights).backward()
    (found @ weights).backward()
    ours = dict(network.model.named_parameters())
    for key, parameter in reference.named_parameters():
        scale = max(1.0, parameter.grad.abs().max().item())
        torch.testing.assert_close(ours[key].grad, parameter.grad, rtol=0, atol=5e-5 * scale, msg=key)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_batch_with_shared_prefixes_has_the_loss_and_gradients_of_separate_sequences(name):
    assert_matches_transformers(name, network_of(name))


@pytest.mark.parametrize("name", PACKED)
def test_the_padded_path_does_too(name):
    assert_matches_transformers(name, PlainNetwork(model_of(name), torch.float32))


@pytest.mark.parametrize("name", PACKED)
def test_saving_memory_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(hardware.SIZES["cpu"], "logits", 260 * 7)
    network = network_of(name)
    network.recompute_activations()
    assert_matches_transformers(name, network)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", PACKED)
def test_the_accelerators_kernel_agrees(name, fused, monkeypatch):
    monkeypatch.setattr(spans.SpanLayout, "_tiled", property(lambda layout: layout._padded))
    monkeypatch.setattr("tutelage.network.attention.padded._UNFUSED_DEVICES", () if fused else ("cpu",))
    assert_matches_transformers(name, network_of(name))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bf16_arithmetic_gives_fp32_gradients_near_the_exact_ones(name):
    exact, rounded = network_of(name), network_of(name, torch.bfloat16)
    branches = branching_batch(exact.model.config.is_encoder_decoder)
    losses = [network.logprobs(branches).mean() for network in (exact, rounded)]
    sum(losses).backward()
    assert 0 < abs(losses[0] - losses[1]) < 0.03
    gradients = [torch.cat([each.grad.flatten() for each in net.trainable().values()]) for net in (exact, rounded)]
    assert gradients[1].dtype == torch.float32
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_rounded_copies_die_with_the_update_that_outdates_them():
    trained, fresh = network_of("llama", torch.bfloat16), network_of("llama", torch.bfloat16)
    branches = branching_batch(False)
    before = trained.logprobs(branches)
    for network in (trained, fresh):
        for parameter in network.trainable().values():
            parameter.data.mul_(1.1)
    trained.weights_changed()
    assert torch.equal(trained.logprobs(branches), fresh.logprobs(branches))
    assert not torch.equal(trained.logprobs(branches), before)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3_text", "t5"])
def test_every_familys_norm_gets_the_faster_one(name):
    norms = [module for module in network_of(name).model.modules() if "Norm" in type(module).__name__]
    assert {type(norm) for norm in norms} == {RmsNorm}


@pytest.mark.parametrize("name", PACKED)
def test_the_probe_passes_what_can_be_packed(name):
    assert why_unpackable(config_of(name)) is None


@pytest.mark.parametrize("name", PLAIN)
def test_the_probe_sees_leaks_and_windows_kept_in_a_mask(name):
    assert "other results" in why_unpackable(config_of(name))


def test_the_probe_fails_unknown_keywords_and_length_dependent_rope():
    assert "s_aux" in why_unpackable(config_of("gpt_oss", num_local_experts=4))
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    assert "length" in why_unpackable(config_of("phi3", rope_parameters=rope, original_max_position_embeddings=16))


def test_the_probe_leaves_the_callers_random_state_alone():
    state = torch.get_rng_state()
    assert why_unpackable(config_of("llama", rms_norm_eps=3e-6)) is None
    assert torch.equal(torch.get_rng_state(), state)
