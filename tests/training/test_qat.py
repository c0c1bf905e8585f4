import pytest
import torch
from tiny import branching_batch, colour_rows, losses, model_of, saved_weights
from transformers.pytorch_utils import Conv1D

from tutelage import InputError, Model
from tutelage.network.packed import PackedNetwork
from tutelage.network.projection import LowRank, Projection
from tutelage.network.quantization import as_quantized
from tutelage.stages.windows import after

TEXT = [{"text": "the quick brown fox jumps over the lazy dog"}]
STEADY = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}, "lr": 3e-3}


def engines_loss(path, precision):
    """Of the text and its end token, as training counts it."""
    model = Model(path, precision=precision, device="cpu")._opened()
    text, network = model.renderer.running_text(), model.network_for("auto")
    ids = [*model.renderer.tokenizer.encode(TEXT[0]["text"]), text.end]
    with network.sampling():
        return -network.logprobs([after(text.start, torch.tensor(ids).numpy())]).mean().item()


@pytest.mark.parametrize("algo", ["lora", "full_param"])
@pytest.mark.parametrize(("name", "qat"), [("gpt2", "int4"), ("gpt2", "int8"), ("llama", "int4"), ("gpt_neo", "int4")])
def test_training_sees_what_the_engine_runs_also_after_updates(tiny, name, qat, algo):
    tuned = tiny(name).finetune(
        TEXT, "pretrain", algo, qat=qat, max_steps=4, eval_data=TEXT, iterator_roll=False, **STEADY
    )
    for found, model in ((losses(tuned)[0], tiny(name)), (tuned.history[-1]["eval_loss"], tuned)):
        quantized, unquantized = (engines_loss(model.model_path, each) for each in (qat, "fp32"))
        assert abs(found - quantized) < min(2e-5, abs(found - unquantized) / 3)
    assert losses(tuned)[-1] < losses(tuned)[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_pass_straight_through_to_weights_and_adapters(transposed):
    torch.manual_seed(0)
    layer = Projection(Conv1D(5, 40) if transposed else torch.nn.Linear(40, 5), torch.float32)
    layer.low_rank, layer.simulated_bits = LowRank(40, 5, 2, 1.5, 0), 4
    torch.nn.init.normal_(layer.low_rank.up)
    inputs = torch.randn(3, 40, requires_grad=True)
    merged = (layer.weight.t() if transposed else layer.weight) + 1.5 * layer.low_rank.up @ layer.low_rank.down
    expected = inputs @ (merged + (as_quantized(merged, 4) - merged).detach()).t() + layer.bias
    found, wanted = layer(inputs), [inputs, *layer.parameters()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), wanted) for each in (found, expected)))


def test_a_mixed_run_takes_both_losses_and_gradients_in_their_shares(tiny):
    options = {"algo": "full_param", "optimizer": "sgd", "max_steps": 1, "max_grad_norm": 0, "lr": 1.0}
    runs = [{}, {"qat": "int4"}, {"qat": "int4", "mixed_qat": True}]
    plain, quantized, mixed = (tiny("gpt2").finetune(colour_rows(), **options, **each) for each in runs)
    assert losses(mixed)[0] == pytest.approx(0.8 * losses(plain)[0] + 0.2 * losses(quantized)[0])
    for name, weight in saved_weights(mixed).items():
        torch.testing.assert_close(weight, 0.8 * saved_weights(plain)[name] + 0.2 * saved_weights(quantized)[name])


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_last_phase_begins_at_its_share_of_the_steps(tiny, name):
    plain, late = (
        tiny(name).finetune(colour_rows(), max_steps=4, **each) for each in ({}, {"qat": "int4", "qat_start": 0.5})
    )
    assert [ours == theirs for ours, theirs in zip(losses(late), losses(plain), strict=True)] == [
        True,
        True,
        False,
        False,
    ]


def test_an_architecture_that_the_engine_cannot_quantize_is_refused(tiny):
    with pytest.raises(InputError, match="Leave qat out"):
        tiny("mixtral").finetune(colour_rows(), qat="int8")


def test_switching_the_simulation_off_gives_the_float_weights_again():
    network, batch = PackedNetwork(model_of("gpt2"), torch.float32), branching_batch(False)
    before = network.logprobs(batch)
    network.simulate(4)
    assert not network.logprobs(batch).equal(before)
    network.simulate(None)
    assert network.logprobs(batch).equal(before)
