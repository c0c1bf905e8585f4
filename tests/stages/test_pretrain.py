import bz2
import gzip
import json
import lzma
import math
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import POSITIONS, byte_tokenizer, colour_rows, load_elsewhere, losses, saved_weights
from transformers import AutoTokenizer, GPT2Config

from tutelage import Data, InputError, Model
from tutelage.cli import main
from tutelage.data import corpus, stored
from tutelage.render import vocabularies
from tutelage.render.codec import Codec
from tutelage.render.running import RunningText
from tutelage.stages.pretrain import VALIDATED_TOKENS, validated_rows
from tutelage.stages.windows import Windows

TEXT = "".join(f"The {animal} sat on mat {number}.\n" for number in range(40) for animal in ("cat", "dog", "émeu"))
CONFIG = {"model_type": "gpt2", "vocab_size": 300, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def folder_of(**texts):
    Path("corpus").mkdir(exist_ok=True)
    for split, text in texts.items():
        Path("corpus", f"{split}.txt").write_text(text, encoding="utf-8")
    return "corpus"


def pretrained(data=None, config=CONFIG, precision="fp32", **options):
    data = folder_of(train=TEXT, valid=TEXT[:200], test=TEXT[200:400]) if data is None else data
    return Model.from_config(config, "new", precision=precision, device="cpu").finetune(data, "pretrain", **options)


def documents(data, separator=None):
    found = []
    for piece in Data(data).corpus(separator) if not isinstance(data, Data) else data.corpus(separator):
        found += [""] * piece.opens
        found[-1] += piece.text
    return found


@pytest.mark.parametrize("vocab_type", ["word", "bbpe", "gpt2"])
def test_one_word_a_file_trains_a_step(vocab_type):
    config = GPT2Config(vocab_size=50257, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    model = pretrained(Data(folder_of(train="train", valid="valid", test="test")), config, vocab_type=vocab_type)
    network, tokenizer = load_elsewhere(model)
    assert len(model.history) == 1
    assert network.config.vocab_size == len(network.get_input_embeddings().weight) == len(tokenizer) < 300
    assert config.vocab_size == 50257
    assert math.isfinite(model.benchmark("perplexity", "corpus").metrics["bits_per_byte"])
    assert model.generate("train", max_tokens=2)[0][0].token_ids


def test_a_model_of_few_positions_is_packed_too(capsys):
    assert pretrained(config=CONFIG | {"n_positions": 2}, max_steps=1, batch_size=3).history[0]["tokens"] == 6
    assert "padded path" not in capsys.readouterr().err


def test_a_new_model_learns_logs_and_can_be_taught_a_template(capsys):
    model = pretrained(epochs=8, batch_size=8, logging_steps=5, lr=1e-2)
    first, last = model.history[0], model.history[-1]
    assert last["eval_loss"] < first["loss"] / 3
    assert (first["batch"], first["tokens"]) == (1, 8 * 16)
    assert last["eval_perplexity"] == pytest.approx(math.exp(last["eval_loss"]))
    line = next(line for line in capsys.readouterr().err.splitlines() if "step 5/" in line)
    assert all(word in line for word in ("epoch 1", "batch 5/", "lr ", "ms/batch", "tokens/s", "perplexity"))
    assert f"loss {np.mean(losses(model)[:5]):.4f}" in line
    assert model.generate("The cat sat", max_tokens=2)[0][0].text == " on mat"
    assert AutoTokenizer.from_pretrained(model.model_path).chat_template is None
    assert model._open("sft").renderer.saved_kind == "alpaca"


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma", "gpt_neox"])
@pytest.mark.parametrize("vocab_type", ["word", "bbpe"])
def test_the_saved_tokenizer_is_the_one_that_was_trained(model_type, vocab_type):
    config = {"model_type": model_type, "vocab_size": 300, "max_position_embeddings": 16, **LLAMA}
    model = pretrained(config=config | {"num_key_value_heads": 2}, vocab_type=vocab_type, max_steps=1)
    trained = vocabularies.train_tokenizer(vocab_type, 300, [TEXT])
    assert AutoTokenizer.from_pretrained(model.model_path).encode(TEXT) == trained.encode(TEXT)
    assert json.loads(Path(model.model_path, "generation_config.json").read_text())["eos_token_id"] == [0]


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mamba", "gpt_neo"])
def test_the_loss_is_that_of_each_document_alone(tiny, name):
    model, texts = tiny(name), ["one two", "three", "x" * 30 + " four"]
    network, tokenizer = load_elsewhere(model)
    total = count = 0
    for text in texts:
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]])
        total, count = total + network(ids, labels=ids).loss.item() * (ids.numel() - 1), count + ids.numel() - 1
    tuned = model.finetune([{"text": text} for text in texts], "pretrain", max_steps=1, seq_len=POSITIONS)
    assert (tuned.history[0]["loss"], tuned.history[0]["tokens"]) == (pytest.approx(total / count, abs=1e-5), count)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neo"])
@pytest.mark.parametrize("algo", ["lora", "full_param"])
def test_a_model_goes_on_with_its_own_tokenizer_up_to_its_last_position(tiny, name, algo):
    tuned = tiny(name).finetune([{"text": TEXT}], "pretrain", algo, max_steps=3, batch_size=2, lr=3e-3)
    assert tuned.history[0]["tokens"] == 2 * POSITIONS
    assert load_elsewhere(tuned)[1].get_vocab() == byte_tokenizer().get_vocab()
    before, after = (each.benchmark("perplexity", [{"text": TEXT}]).metrics["loss"] for each in (tiny(name), tuned))
    assert after < before


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(2, 12), st.integers(0, 99), st.booleans())
def test_windows_score_every_token_once_after_its_own_documents_tokens(lengths, seq_len, offset, has_prefix):
    numbers = iter(range(10, 999))
    tokens = np.array([token for length in lengths for token in (*(next(numbers) for _ in range(length)), 1)])
    text = RunningText(Codec(byte_tokenizer(), ""), 2, 1)
    text.prefix = [2] * has_prefix
    windows = Windows(tokens, text, seq_len, offset % min(seq_len - has_prefix, len(tokens)))
    branches = windows.branches(range(len(windows)))
    assert sorted(np.concatenate([each.tokens[each.scored] for each in branches])) == sorted(tokens)
    firsts = {tokens[0], *tokens[1:][tokens[:-1] == 1]}
    for each in branches:
        body = [token for token in each.tokens if token > 2]
        assert len(each.tokens) <= windows.longest <= seq_len + 1
        assert body == list(range(body[0], body[-1] + 1))
        assert not firsts & set(body[1:])
        assert each.tokens[0] == 2 or not has_prefix
        assert (each.tokens[each.scored[0] - 1] == 2) == (each.tokens[each.scored[0]] in firsts)


def test_each_epoch_cuts_elsewhere_and_a_run_resumes_exactly(monkeypatch):
    offsets, branches = [], Windows.branches
    monkeypatch.setattr(Windows, "branches", lambda self, rows: offsets.append(self.offset) or branches(self, rows))
    options = {"epochs": 4, "batch_size": 32, "perform_eval": False}
    whole = pretrained(**options)
    assert len(set(offsets)) > 2

    def interrupt(row):
        if row["step"] == len(whole.history) - 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrained(result_model_name="again", callbacks=[interrupt], **options)
    resumed = pretrained(result_model_name="again", **options)
    assert all(weight.equal(saved_weights(resumed)[name]) for name, weight in saved_weights(whole).items())
    offsets.clear()
    assert losses(pretrained(iterator_roll=False, seed=1, **options))[0] != losses(whole)[0]
    assert set(offsets) == {0}


def test_the_end_of_a_corpus_without_a_valid_split_is_held_out():
    model = pretrained([{"text": TEXT * 3}], max_steps=1)
    data = json.loads(Path(model.model_path, "tutelage.json").read_text())["data"]
    assert data["validation_tokens"] / data["train_tokens"] == pytest.approx(0.05, abs=0.015)
    assert "eval_bits_per_byte" in model.history[0]


@pytest.mark.parametrize("source", ["train.txt", "train.jsonl.gz"])
def test_tokens_come_from_the_cache_until_the_corpus_or_tokenizer_changes(monkeypatch, source):
    def write(text):
        content = text.encode() if source.endswith("txt") else gzip.compress(json.dumps({"body": text}).encode(), 0)
        Path(source).write_bytes(content)
        os.utime(source, (1, 1))
        return Data(source, **{} if source.endswith("txt") else {"text": "body"})

    monkeypatch.setattr(stored, "OPENED_AT_ONCE", 0)
    first = pretrained(write(TEXT), max_steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.Corpus, "__iter__", None)
        patch.setattr(stored, "read_file", None)
        assert losses(pretrained(Data(source, text="body") if "gz" in source else source, max_steps=2))[:1] == losses(
            first
        )
    assert losses(pretrained(write(TEXT.replace("cat", "cow", 9)), max_steps=1)) != losses(first)
    pretrained(Data(source, text="body") if "gz" in source else source, max_steps=1, vocab_size=260)
    assert len(list(Path("output/cache/tokens").glob("[!.]*"))) == 3


def test_a_file_that_changes_after_it_is_opened_never_enters_the_cache():
    data = Data(folder_of(train=TEXT))
    folder_of(train="other")
    with pytest.raises(InputError, match="changed or removed"):
        pretrained(data)


def zstandard(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".XZ", lzma.compress), (".zst", zstandard)],
)
def test_compressed_files_read_as_plain_ones(suffix, pack):
    Path(f"a.txt{suffix}").write_bytes(pack("\ufeffé\r\n\r\nb\r\n".encode()))
    Path(f"a.jsonl{suffix}").write_bytes(pack(b'{"text": "one"}\n{"text": " "}\n{"text": "two"}\n'))
    assert documents(f"a.txt{suffix}") == ["é\n\nb\n"]
    assert list(Data(f"a.txt{suffix}")) == [{"text": "é"}, {"text": "b"}]
    assert documents(f"a.jsonl{suffix}") == ["one", "two"]
    if suffix:
        Path(f"cut.txt{suffix}").write_bytes(pack(TEXT.encode())[:-30])
        with pytest.raises(InputError, match=r"Could not read cut\.txt.*compress it again"):
            documents(f"cut.txt{suffix}")


def test_the_file_names_of_wikitext_and_one_billion_word():
    names = {
        "wiki/wiki.train.tokens": "a",
        "wiki/wiki.valid.raw": "b",
        "wiki/wiki.test.tokens": "c",
        "news/training-monolingual.tokenized.shuffled/news.en-00001-of-00100": "a",
        "news/training-monolingual.tokenized.shuffled/news.en-00002-of-00100": "a2",
        "news/heldout-monolingual.tokenized.shuffled/news.en-00000-of-00100": "c b",
        "news/heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050": "c",
        "news/heldout-monolingual.tokenized.shuffled/news.en.heldout-00001-of-00050": "b",
    }
    for name, text in names.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    found = [[documents(Data(name).part(role)) for role in ("train", "valid", "test")] for name in ("wiki", "news")]
    assert found == [[["a"], ["b"], ["c"]], [["a", "a2"], ["b"], ["c"]]]


def test_a_folder_reads_a_compressed_copy_once_and_takes_no_title_for_a_split():
    folder_of(emma="a", dracula="b", ulysses="c")
    Path("corpus/emma.txt.gz").write_bytes(gzip.compress(b"a"))
    assert documents("corpus") == ["b", "a", "c"]
    folder_of(**{"the-great-train-robbery": "d", "turing-test": "e"})
    with pytest.raises(InputError, match="sub-folder named train"):
        Data("corpus")


def test_lines_that_stay_neighbours_stay_one_document():
    Path("a.txt").write_text("a\n \nb\nc\nd\n")
    data = Data("a.txt")
    assert documents(data[:3]) == ["a\n\nb\nc\n"]
    assert documents(data.transform(lambda row: row if row["text"] != "c" else None)) == ["a\n\nb\n", "d\n"]
    assert documents(data[:], "\n\n") == documents(data, "\n\n") == ["a", "b\nc\nd\n"]
    Data([{"text": "x"}, {"text": "y"}]).save("a.parquet")
    assert documents("a.parquet") == ["x", "y"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["ab", "c", " ", "\n", "--", "é"]), max_size=60).map("".join),
    st.sampled_from([None, "--", "\n"]),
)
def test_pieces_are_bounded_and_join_to_the_documents(text, separator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "PIECE", 4)
        pieces = list(corpus.Corpus("data", None, {}, None, separator)._pieces([text], "file"))
    joined = "".join("\0" * piece.opens + piece.text for piece in pieces).split("\0")[1:]
    expected = [each for each in (text.split(separator) if separator else [text]) if each.strip()]
    assert [each.lstrip() for each in joined] == [each.lstrip() for each in expected]
    assert all(len(piece.text) <= 12 for piece in pieces)


@pytest.mark.parametrize(
    "name", ["word", "bbpe", "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_a_document_in_pieces_has_the_tokens_of_the_whole(monkeypatch, name):
    monkeypatch.setattr(corpus, "PIECE", 40)
    tokenizer = AutoTokenizer.from_pretrained(name) if "/" in name else vocabularies.train_tokenizer(name, 300, [TEXT])
    text = RunningText(Codec(tokenizer, ""), None, tokenizer.eos_token_id)
    found = [ids for _, ids in text.encode(Data([{"text": TEXT}]).corpus())]
    assert len(found) > 50
    assert [token for ids in found for token in ids] == tokenizer.encode(TEXT, add_special_tokens=False)
    spelt = Data([{"text": f"a {tokenizer.eos_token} b " * 20}]).corpus()
    assert not any(tokenizer.eos_token_id in ids for _, ids in text.encode(spelt))


def test_a_word_vocabulary_keeps_the_commonest_words_and_wikitexts_unknown():
    tokenizer = vocabularies.train_tokenizer("word", 5, ["<unk> b a <unk> a b a c\n"])
    assert tokenizer.get_vocab() == {"<|endoftext|>": 0, "<unk>": 1, "\n": 2, "a": 3, "b": 4}
    text = RunningText(Codec(tokenizer, ""), None, 0)
    pieces = [("a <unk>  c\n", "file", True), ("b\n", "file", False)]
    assert [ids for _, ids in text.encode(pieces)] == [[3, 1, 1, 2], [4, 2]]


def test_merges_are_learnt_from_all_through_a_large_corpus(monkeypatch):
    monkeypatch.setattr(vocabularies, "SAMPLE_BYTES", 100)
    assert list(vocabularies._sample(f"{number:04}" for number in range(1000))) == [
        f"{n:04}" for n in range(0, 1000, 64)
    ]


def test_the_sample_is_smaller_where_no_word_repeats(monkeypatch):
    monkeypatch.setattr(vocabularies, "DISTINCT_BYTES", 100)
    assert len(list(vocabularies._sample(["same words"] * 1000))) == 1000
    assert len(list(vocabularies._sample(f"{number:04}" for number in range(1000)))) == 16


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b" \n\n", {}, "train split of corpus has no rows"),
        (b"fine\ncaf\xe9\n", {}, r"train\.txt, line 2: this is not UTF-8"),
        (b"a", {"seq_len": 17}, "seq_len=17 is beyond the model's 16 positions"),
        (b"a", {"vocab_size": 256}, "smaller than its alphabet.*257"),
        (b"a", {"vocab_size": 3, "vocab_type": "word"}, "smaller than its alphabet"),
        (b"a", {"vocab_type": "bpe"}, "Did you mean 'bbpe'"),
        (b"a", {"document_separator": "<eod>"}, "'<eod>' is nowhere in corpus"),
        (b"a", {"algo": "lora"}, "no trained weights"),
        (b"a", {"max_length": 8}, "as seq_len"),
        (b"a", {"lr_scheduler_type": "reduce_on_plateau"}, "needs validation"),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_bad_input_is_named(monkeypatch, text, options, message, is_large):
    if is_large:
        monkeypatch.setattr(stored, "OPENED_AT_ONCE", 0)
        message = "corpus has no text" if "no rows" in message else message
    Path("corpus").mkdir()
    Path("corpus/train.txt").write_bytes(text)
    with pytest.raises(InputError, match=message):
        pretrained("corpus", **options)


def test_the_wrong_model_or_data_is_named(tiny):
    new, text = Model.from_config(CONFIG, "new"), [{"text": "abc"}]
    for call, message in [
        (lambda: new.generate("a"), "only a configuration"),
        (lambda: new.finetune(colour_rows()), "only a configuration"),
        (lambda: new.finetune(colour_rows(), "pretrain"), "not plain text.*text="),
        (lambda: tiny("t5").finetune(text, "pretrain"), "encoder-decoder"),
        (lambda: tiny().finetune(text, "pretrain", vocab_type="word"), "keeps its tokenizer"),
        (lambda: tiny().finetune(colour_rows(), seq_len=4), "for the stage pretrain"),
        (lambda: Model.from_config({"model_type": "gpt2", "n_layers": 1}, "new"), "Did you mean 'n_layer'"),
        (lambda: Model.from_config(CONFIG | {"activation_function": "gleu"}, "new"), "'gleu' is not known"),
        (lambda: Model.from_config(CONFIG | {"n_positions": 1}, "new"), "at least 2 positions"),
        (lambda: Model.from_config({"model_type": "llama", "num_key_value_heads": 3}, "new"), "must divide"),
        (lambda: Model.from_config({"model_type": "llama", "hidden_size": 96}, "new"), "cannot be used"),
        (lambda: Model.from_config("absent.json", "new"), "absent.json cannot be used"),
        (lambda: new.finetune([{"text": "x\ud83d y"}], "pretrain", vocab_type="word"), "row 1: .*surrogate"),
        (lambda: Model.from_config({"model_type": "t5"}, "new"), "decoder-only"),
        (lambda: Model.from_config({"model_type": "lama"}, "new"), "Did you mean 'llama'"),
        (lambda: Model.from_config(CONFIG | {"n_head": 5}, "new").finetune(text, "pretrain"), "divisible"),
        (lambda: Model.from_config({"model_type": "qwen2"}, "new").finetune(text, "pretrain"), "with Qwen2Tokenizer"),
        (lambda: tiny().benchmark("perplexity", text, temperature=1), "temperature would have no effect"),
        (lambda: tiny().benchmark("perplexity", text, window=4, stride=5), "would skip tokens"),
        (lambda: tiny().benchmark("rouge", colour_rows(), stride=5), "stride would have no effect"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_the_commands_take_a_configuration_file_and_another_models_tokenizer(tiny_folder, capsys):
    Path("small.json").write_text(json.dumps(CONFIG))
    folder_of(train=TEXT, test="one\n\ntwo")
    options = ["--stage", "pretrain", "--vocab-type", str(tiny_folder("gpt2")), "--name", "small", "--max-steps", "2"]
    assert main(["finetune", "small.json", "corpus", *options, "--lr-scheduler-type", "wsd"]) == 0
    capsys.readouterr()
    assert main(["benchmark", "small", "perplexity", "corpus", "--document-separator", r"\n\n", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["count"], report["record"]["window"], report["record"]["stride"]) == (2, 16, 8)
    assert len(saved_weights(Model("small"))["transformer.wte.weight"]) == 260


@pytest.mark.parametrize("name", ["gpt2", "gpt_neo"])
@pytest.mark.parametrize(("window", "stride"), [(POSITIONS, POSITIONS), (24, 7), (5, 1)])
def test_perplexity_equals_a_token_by_token_count(tiny, name, window, stride):
    model, texts = tiny(name), [TEXT[:190], "é"]
    network, tokenizer = load_elsewhere(model)
    nats = []
    for text in texts:
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
        starts = [max(0, math.ceil((at - window) / stride)) * stride for at in range(1, len(ids))]
        read = {start: network(ids[None, start : start + window]).logits[0].log_softmax(1) for start in set(starts)}
        nats.append([-read[start][at - start, ids[at + 1]].item() for at, start in enumerate(starts)])
    report = model.benchmark("perplexity", [{"text": text} for text in texts], window=window, stride=stride)
    loss = np.mean(nats[0] + nats[1])
    assert report.metrics == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2)}
    )
    assert [row["loss"] for row in report.rows] == pytest.approx(list(map(np.mean, nats)))
    assert report.intervals["loss"][0] < loss < report.intervals["loss"][1]


def test_validation_counts_bytes_as_the_benchmark_does():
    model = pretrained(max_steps=1)
    row, report = model.history[0], model.benchmark("perplexity", "corpus/valid.txt")
    tokens, size = report.rows[0]["tokens"], len(TEXT[:200].encode())
    assert report.metrics["bits_per_byte"] == pytest.approx(report.metrics["loss"] * tokens / size / math.log(2))
    assert row["eval_bits_per_byte"] == pytest.approx(row["eval_loss"] * (tokens + 1) / size / math.log(2), rel=0.02)


def test_only_a_sample_of_a_large_validation_corpus_is_read():
    windows = Windows(np.zeros(10 * VALIDATED_TOKENS, np.uint16), RunningText(Codec(byte_tokenizer(), ""), 2, 1), 64)
    assert 64 * len(validated_rows(windows)) == pytest.approx(VALIDATED_TOKENS, rel=0.01)
