import os
from pathlib import Path

import gguf
import httpx2
import pytest
from exportable import CHATS, TEXTS, saved_with
from parrot import CALL, SAYING, TOOLS, chat, serving_gguf
from tiny import byte_tokenizer, save_model
from tokenizers import normalizers, pre_tokenizers

from tutelage import Model
from tutelage.errors import InputError
from tutelage.export.vocabulary import WORD_RULES

with_llama_cpp = pytest.mark.skipif("TUTELAGE_TEST_LLAMA_SERVER" not in os.environ, reason="needs llama-server")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
CALLING = [*chat("!", content="ok", tool_calls=[CALL]), {"role": "tool", "content": "1"}]
LINEAR = {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 8}
GEMMA3["rope_parameters"] = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 50}}


def post(url, **body):
    reply = httpx2.post(url, json=body, trust_env=False, timeout=20)
    assert reply.is_success, reply.text
    return reply.json()


def their_prompt(url, messages, **more):
    text = post(f"{url}/apply-template", messages=messages, **more)["prompt"]
    return post(f"{url}/tokenize", content=text, add_special=True)["tokens"]


def assert_same_model(model, url):
    renderer = model._opened().renderer
    for text in TEXTS:
        ours = renderer.tokenizer.encode(f"<s>{text}", add_special_tokens=False)
        assert post(f"{url}/tokenize", content=f"<s>{text}")["tokens"] == ours
    for messages in CHATS:
        assert their_prompt(url, messages) == renderer.prompt(messages).tokens
    assert their_prompt(url, CALLING, tools=TOOLS * 2) == renderer.prompt(CALLING, TOOLS * 2).tokens
    ((ours,),) = model.generate([CHATS[2]], max_tokens=6, logprobs=True)
    asking = {"prompt": their_prompt(url, CHATS[2]), "temperature": 0, "n_predict": 1, "n_probs": 2}
    for at, (token, logprob) in enumerate(zip(ours.token_ids, ours.logprobs, strict=True)):
        # Random weights write broken characters, which the server holds back unless a whole one is forced.
        reply = post(
            f"{url}/completion",
            **asking | {"prompt": asking["prompt"] + ours.token_ids[:at], "grammar": 'root ::= "e"'},
        )
        theirs = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
        assert [theirs.get(token), max(theirs.values())] == pytest.approx([logprob] * 2, abs=0.004)  # ties may swap


@with_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "tokenizer", "template", "changes"),
    [
        ("llama", "llama-bpe", "llama3", {"rope_parameters": LLAMA3, "head_dim": 16, "max_position_embeddings": 512}),
        ("llama", "smollm", "plain", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("mistral", "llama", "mistral", {}),
        ("qwen2", "qwen2", "plain", {}),
        ("qwen3", "qwen35", "chatml", {"max_position_embeddings": 512}),
        ("gpt2", "gpt-2", "alpaca", {"n_inner": 48}),
        ("gemma2", "gemma", "plain", {"query_pre_attn_scalar": 8}),
        ("gemma3_text", "gemma", "mistral", GEMMA3),
    ],
)
def test_llama_cpp_has_the_same_tokens_and_probabilities(tmp_path, architecture, tokenizer, template, changes):
    folder = saved_with(tmp_path / "base", architecture, tokenizer, **changes)
    model = Model(folder, template_type=template, precision="fp32")
    with serving_gguf(model.export("model.gguf", "gguf")) as url:
        assert_same_model(model, url)


@with_llama_cpp
@pytest.mark.parametrize("rule", ["gpt2", "bbpe"], ids=["gpt2", "qwen35"])
def test_a_model_pretrained_here_runs(monkeypatch, rule):
    # bbpe's own rule is refused, as llama.cpp lacks it. Its trainer gives a tokenizer with Qwen3.5's rule here.
    monkeypatch.setattr("tutelage.render.vocabularies._BBPE_WORDS", WORD_RULES["qwen35"])
    config = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128}
    rows, fresh = [{"text": text} for text in TEXTS * 4], Model.from_config(config, "fresh", precision="fp32")
    model = fresh.finetune(rows, "pretrain", vocab_type=rule, vocab_size=320, max_steps=10, batch_size=2, lr=1e-2)
    with serving_gguf(model.export("model.gguf", "gguf")) as url:
        assert_same_model(model, url)


@with_llama_cpp
@pytest.mark.parametrize("quantization", ["f16", "q8_0", "q4_0"])
def test_a_trained_model_chats_alike_in_each_quantization(parrot_folder, quantization):
    model = Model(parrot_folder)
    path = model.export("parrot", "gguf", quantization) / "model.gguf"
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["output_norm.weight"]) == (quantization.upper(), "F32")
    with serving_gguf(path) as url:
        reply = post(f"{url}/v1/chat/completions", messages=[{"role": "user", "content": "say"}], temperature=0)
        assert their_prompt(url, CALLING, tools=TOOLS) == model._opened().renderer.prompt(CALLING, TOOLS).tokens
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (SAYING, "stop")


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("t5", {}, "a t5 model"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("gemma2", {}, "query_pre_attn_scalar"),
        ("gemma3_text", {}, "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, architecture, changes, reason):
    with pytest.raises(InputError, match=f"{reason}.*Export it as hf"):
        Model(save_model(architecture, tmp_path / "base", **changes)).export("out", "gguf")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("part", "value", "reason"),
    [
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "splits text"),
        ("normalizer", normalizers.Lowercase(), "normalizes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_before_weights_load(tmp_path, part, value, reason):
    folder, tokenizer = save_model("llama", tmp_path / "base"), byte_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    tokenizer.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=reason):
        Model(folder).export("out.gguf", "gguf")


def test_a_file_and_its_modelfile_replace_only_an_export(tiny):
    path = tiny().export("a.gguf", "gguf")
    written, beside = path.stat().st_mtime_ns, Path("a.Modelfile")
    beside.unlink()
    assert tiny().export(path, "gguf", "f16").stat().st_mtime_ns == written
    assert 'FROM "./a.gguf"' in beside.read_text()
    with pytest.raises(InputError, match="forced_rewrite"):
        tiny().export(path, "gguf", "q8_0")
    assert tiny().export(path, "gguf", "q8_0", forced_rewrite=True).stat().st_mtime_ns != written
    beside.write_text("mine")
    with pytest.raises(InputError, match="not exported by Tutelage"):
        tiny().export(path, "gguf", forced_rewrite=True)
    assert sorted(each.name for each in Path().iterdir()) == ["a.Modelfile", "a.gguf"]
