import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny import byte_tokenizer, colour_rows, load_elsewhere, losses, model_of, saved_weights
from transformers import AutoModelForCausalLM, pipeline

from tutelage import InputError, Model, RunError
from tutelage.network.loan import _margins

SETUP = {"template_type": "plain", "precision": "fp32", "device": "cpu"}


def borrow(network, tokenizer=None, **options):
    tokenizer = byte_tokenizer(network.config.is_encoder_decoder) if tokenizer is None else tokenizer
    return Model.from_transformers(network, tokenizer, **SETUP | options)


def state_of(network, tokenizer):
    tensors = [*network.named_parameters(), *network.named_buffers()]
    return (
        [(name, each.data_ptr(), each.dtype, each.requires_grad, each.tolist()) for name, each in tensors],
        [(name, type(module), module.training) for name, module in network.named_modules()],
        (network.config.to_dict(), network.config._attn_implementation, network.generation_config.to_dict()),
        (len(tokenizer), tokenizer.chat_template, tokenizer.eos_token, torch.get_rng_state().tolist()),
    )


def score(model):
    return model.logprobs("abc", "def")[0]


@torch.no_grad()
def own_score(network):
    tokens = torch.tensor([byte_tokenizer().encode("abcdef")])
    logprobs = network(input_ids=tokens).logits[0, 2:-1].log_softmax(-1)
    return pytest.approx(logprobs.gather(1, tokens[0, 3:, None]).sum().item(), abs=1e-3)


def with_adapter(name, **options):
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    network = get_peft_model(model_of(name), config).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, network.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return network


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "mixtral", "bart", "mamba"])
def test_it_answers_as_the_same_model_from_disk_and_changes_nothing(tiny, name):
    network = model_of(name).train()
    tokenizer = byte_tokenizer(network.config.is_encoder_decoder)
    before = state_of(network, tokenizer)
    answers = borrow(network, tokenizer).generate(["abc", "de"], max_tokens=6)
    assert state_of(network, tokenizer) == before
    assert answers == tiny(name).generate(["abc", "de"], max_tokens=6)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_rounding_leaves_the_users_weights_alone(tiny, precision):
    network, tokenizer = model_of("llama"), byte_tokenizer()
    before = state_of(network, tokenizer)
    found = score(borrow(network, tokenizer, precision=precision))
    assert state_of(network, tokenizer) == before
    assert found == score(tiny(precision=precision))


def test_storage_is_shared():
    network = model_of("llama")
    score(model := borrow(network))
    ours = model._opened().network.model
    assert ours.get_input_embeddings().weight.data_ptr() == network.get_input_embeddings().weight.data_ptr()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_call_sees_the_weights_as_they_are_then(precision):
    network = model_of("llama")
    model, layer = borrow(network, precision=precision), network.model.layers[0].mlp.up_proj
    seen, opened = [score(model)], model._opened()
    assert model._opened() is opened
    for change in (
        lambda: layer.weight.detach().mul_(2),
        lambda: layer.weight.data.neg_(),
        lambda: setattr(layer, "weight", torch.nn.Parameter(layer.weight.flip(0))),
        lambda: setattr(network.config, "rms_norm_eps", 0.5),
    ):
        change()
        seen.append(score(model))
        assert seen[-1] == score(borrow(copy.deepcopy(network), precision=precision))
    assert len(set(seen)) == 5


def test_a_change_during_a_stream_is_an_error():
    model = borrow(network := model_of("llama"))
    assert "".join(model.stream("abc", max_tokens=6)) == model.generate("abc", max_tokens=6)[0][0].text
    pieces = model.stream("abc", max_tokens=6)
    network.lm_head.weight.data.neg_()
    with pytest.raises(RunError, match="changed during the stream"):
        list(pieces)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accelerators_checksum_shows_the_usual_edits(dtype):
    matrix = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = matrix.clone()
    nudged[2, 3] = torch.nextafter(nudged[2, 3], nudged.new_tensor(9))
    variants = [matrix, nudged, -matrix, matrix.flip(0), matrix.flip(1)]
    assert len({tuple(_margins(each).tolist()) for each in variants}) == len(variants)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"use_dora": True}),
        ("qwen3", {"trainable_token_indices": byte_tokenizer().encode("ad")}),
    ],
)
def test_a_peft_model_answers_with_whichever_adapters_are_on(name, options):
    network, tokenizer = with_adapter(name, **options), byte_tokenizer()
    before, model = state_of(network, tokenizer), borrow(network, tokenizer)
    assert (adapted := score(model)) == own_score(network)
    assert state_of(network, tokenizer) == before
    with network.disable_adapter():
        assert score(model) == own_score(network) != adapted
    network.merge_adapter()
    assert score(model) == pytest.approx(adapted, abs=1e-3)


def test_a_pipeline_or_a_loaded_model_brings_its_tokenizer(tiny, tiny_folder):
    piped = pipeline("text-generation", model_of("llama"), tokenizer=byte_tokenizer(), device="cpu")
    loaded = AutoModelForCausalLM.from_pretrained(tiny_folder("llama"))
    models = [Model.from_transformers(each, None, "mine", **SETUP) for each in (piped, loaded)]
    assert [score(model) for model in models] == [score(tiny())] * 2
    assert (models[0].model_name, models[0].model_path, models[0].history) == ("mine", None, [])


@pytest.mark.parametrize(("name", "algo"), [("qwen3", "full_param"), ("qwen3", "lora"), ("t5", "lora")])
def test_it_trains_as_from_disk_and_the_result_stands_alone(tiny, name, algo):
    network, tokenizer = model_of(name), byte_tokenizer(name == "t5")
    options, template = {"algo": algo, "max_steps": 3, "lr": 1e-2}, "plain" if name == "t5" else "chatml"
    before, model = state_of(network, tokenizer), borrow(network, tokenizer, template_type=template)
    tuned = model.finetune(colour_rows(4), **options)
    assert state_of(network, tokenizer) == before
    expected = tiny(name, template_type=template).finetune(colour_rows(4), **options)
    assert losses(tuned) == pytest.approx(losses(expected))
    torch.testing.assert_close(saved_weights(tuned), saved_weights(expected))
    assert model.finetune(colour_rows(4), **options).model_path == tuned.model_path
    for parameter in network.parameters():
        parameter.data.zero_()
    assert score(Model(tuned.model_name, precision="fp32", device="cpu")) == pytest.approx(score(expected), abs=1e-3)
    load_elsewhere(tuned)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_adapters_on_a_peft_model_rest_on_one_copy_of_it():
    network = with_adapter("qwen3", modules_to_save=["lm_head"])
    for seed in (0, 1):
        assert score(borrow(network).finetune(colour_rows(2), max_steps=1, lr=1e-9, seed=seed)) == own_score(network)
    assert len(list(Path("output/training_results").glob("base~*"))) == 1


def test_named_answers_follow_the_content_and_not_the_object():
    network, rows = model_of("llama"), colour_rows(2)
    first = borrow(network).inference(rows, "answers", temperature=1.0, max_tokens=4)
    assert borrow(copy.deepcopy(network)).inference(rows, "answers", temperature=1.0, max_tokens=4) == first
    network.lm_head.weight.data[5, 5] += 1
    with pytest.raises(InputError, match="differ in: the weights"):
        borrow(network).inference(rows, "answers", temperature=1.0, max_tokens=4)


def test_what_cannot_be_borrowed_is_refused():
    network, tokenizer, altered = model_of("llama"), byte_tokenizer(), model_of("llama")
    altered.model.norm = torch.nn.Identity()
    prompted = get_peft_model(model_of("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for arguments, options, message in [
        (("gpt2",), {}, r"use Model\(name\)"),
        ((network,), {}, "No tokenizer"),
        ((network, "gpt2"), {}, "tokenizer is a str"),
        ((network.model, tokenizer), {}, "LlamaModel writes no text"),
        ((model_of("llama").to("meta"), tokenizer), {}, "not in memory"),
        ((prompted, tokenizer), {}, "prompt-tuning"),
        ((altered, tokenizer), {}, r"other layers .*model\.norm\.weight"),
        ((network, tokenizer), {"revision": "main"}, "no revision"),
    ]:
        with pytest.raises(InputError, match=message):
            score(Model.from_transformers(*arguments, **options))
