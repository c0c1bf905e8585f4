"""Reward models: their loss, and that they score the same here, after reloading and in plain transformers."""

import copy
import json
import math
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from tiny import ENCODERS, colour_pairs, colour_rows, losses, model_of, save_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

from tutelage import InputError, Model
from tutelage.cli import main
from tutelage.jobs import preparation
from tutelage.network.classifiers import PaddedClassifier
from tutelage.network.encoders import PackedEncoder
from tutelage.network.forest import Branch

PAIRS = colour_pairs(6)
PROMPTS, ANSWERS = (
    [pair["prompt"] for pair in PAIRS] * 2,
    [pair[side] for side in ("chosen", "rejected") for pair in PAIRS],
)


def elsewhere(model, name):
    folder = Path(model.model_path)
    is_adapter = (folder / "adapter_config.json").exists()
    kind = AutoPeftModelForSequenceClassification if is_adapter else AutoModelForSequenceClassification
    network, tokenizer = kind.from_pretrained(folder, num_labels=1).eval(), AutoTokenizer.from_pretrained(folder)

    def score(prompt, answer):
        if name in (*ENCODERS, "t5", "bart"):
            inputs = tokenizer(prompt, answer, return_tensors="pt")
        else:
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
        return network(**inputs).logits.item()

    return score


@pytest.fixture
def classifier(tmp_path):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "kind": AutoModelForSequenceClassification}
    return save_model("distilbert", tmp_path / "classifier", **labels)


@pytest.mark.parametrize("algo", ["lora", "full_param"])
@pytest.mark.parametrize("name", [*ENCODERS, "llama", "gpt2", "gpt_neo", "t5"])
def test_it_learns_and_scores_alike_in_transformers(tiny, name, algo):
    judge = tiny(name).finetune(PAIRS, "reward", algo, max_steps=12, lr=3e-3, eval_data=PAIRS, eval_steps=12)
    scores = judge.score(PROMPTS, ANSWERS)
    assert scores == pytest.approx(list(map(elsewhere(judge, name), PROMPTS, ANSWERS)), abs=2e-4)
    loss = fmean(math.log1p(math.exp(worse - better)) for better, worse in zip(scores[:6], scores[6:], strict=True))
    assert (judge.history[-1]["eval_loss"], judge.history[-1]["eval_accuracy"]) == pytest.approx((loss, 1), abs=1e-4)


@pytest.mark.parametrize("name", [*ENCODERS, "xlm-roberta", "camembert"])
def test_a_packed_encoder_equals_a_padded_one_in_scores_and_gradients(name):
    sizes = ENCODERS.get(name, ENCODERS["roberta"])
    model = model_of(name, AutoModelForSequenceClassification, **sizes, num_labels=3)
    random = np.random.default_rng(0)
    texts = [random.integers(0, 9, length) for length in (60, 1, 33, 60, 7)]  # padding tokens among them
    branches = [Branch(text, scored=np.arange(len(text))[4 : 99 * (name == "bert")]) for text in texts]
    padded, packed = (kind(copy.deepcopy(model), torch.float32) for kind in (PaddedClassifier, PackedEncoder))
    outputs = [network.outputs(branches) for network in (padded, packed)]
    torch.testing.assert_close(*outputs)
    for each in outputs:
        each.square().sum().backward()
    gradients = ({key: weight.grad for key, weight in each.trainable().items()} for each in (padded, packed))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_rankings_loss_is_the_mean_over_its_pairs(tiny):
    rows = [{"prompt": "p", "responses": ["c", "a", "dd", "b"], "ranking": [1, 3, 0, 2]}]
    judge = tiny("roberta").finetune(rows, "reward", max_steps=2, eval_data=rows, load_best_at_end=False)
    scores = judge.score(["p"] * 4, ["a", "b", "c", "dd"])
    expected = fmean(math.log1p(math.exp(worse - better)) for better, worse in combinations(scores, 2))
    assert judge.history[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_it_can_start_from_an_adapter_that_writes_and_be_trained_further(tiny, name):
    writer = tiny(name).finetune(colour_rows(), max_steps=3, lr=1e-2)
    first = writer.finetune(PAIRS, "reward", max_steps=3, eval_data=PAIRS, load_best_at_end=False)
    second = first.finetune(PAIRS, "reward", max_steps=1, batch_size=6)
    assert second.history[0]["loss"] == pytest.approx(first.history[-1]["eval_loss"], abs=1e-4)
    assert second.score(PROMPTS, ANSWERS) == pytest.approx(
        list(map(elsewhere(second, name), PROMPTS, ANSWERS)), abs=2e-4
    )
    fresh = tiny(name).finetune(PAIRS, "reward", max_steps=3, eval_data=PAIRS)
    assert abs(fresh.history[0]["loss"] - first.history[0]["loss"]) > 1e-4


def test_a_trailing_end_token_that_is_also_the_padding_is_passed_over_as_in_transformers(tmp_path):
    model = Model(save_model("llama", tmp_path / "same", pad_token_id=1), template_type="plain")
    judge = model.finetune(PAIRS, "reward", "full_param", max_steps=1)
    assert judge.score(PROMPTS, ANSWERS) == pytest.approx(
        list(map(elsewhere(judge, "llama"), PROMPTS, ANSWERS)), abs=2e-4
    )


def test_a_classifiers_score_is_the_raw_logit_of_a_label_that_must_be_named(classifier):
    model, network = Model(classifier), AutoModelForSequenceClassification.from_pretrained(classifier)
    tokenizer = AutoTokenizer.from_pretrained(classifier)
    for form, texts in ((None, ["so good"]), ("pair", ["so", " good"]), ("answer", [" good"])):
        logits = network(**tokenizer(*texts, return_tensors="pt")).logits[0].tolist()
        for label, index in (("POSITIVE", 1), ("negative", 0), (1, 1), ("0", 0)):
            assert model.score("so", " good", reward_label=label, reward_input=form) == pytest.approx(
                [logits[index]], abs=1e-5
            )
    with pytest.raises(InputError, match=r"several labels.*NEGATIVE, POSITIVE"):
        model.score("so", " good")
    with pytest.raises(InputError, match=r"no label 'POSITIV'. Did you mean 'POSITIVE'"):
        model.score("so", " good", reward_label="POSITIV")


@pytest.mark.parametrize("algo", ["lora", "full_param"])
def test_a_classifier_with_labels_can_become_a_reward_model(classifier, algo):
    judge = Model(classifier).finetune(PAIRS, "reward", algo, max_steps=1, eval_data=PAIRS[:1])
    better, worse = judge.score([PROMPTS[0]] * 2, ANSWERS[::6])
    assert judge.history[0]["eval_margin"] == pytest.approx(better - worse, abs=1e-5)


def test_a_model_is_refused_for_what_it_has_no_head_for(tiny, classifier):
    for name in ("llama", "roberta"):
        with pytest.raises(InputError, match="no trained head"):
            tiny(name).score("a", "b")
    with pytest.raises(InputError, match="no trained head"):
        tiny().finetune(colour_rows(), "ppo", reward=tiny())
    folder = save_model("llama", Path("headless"))
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["LlamaForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="no trained head"):
        Model(folder).score("a", "b", reward_label=0)
    with pytest.raises(InputError, match=r"writes no text. Use score"):
        tiny("qwen3").finetune(PAIRS, "reward", max_steps=1).generate("a")


@pytest.mark.parametrize("name", ["roberta", "llama"])
def test_the_prompt_is_what_gets_cut_and_users_text_stays_text(tiny, name, capsys):
    judge = tiny(name).finetune(PAIRS, "reward", max_steps=1)
    first, second, third = judge.score(["a" * 200 + middle + "z" * 200 for middle in "bbc"], ["yes", "yet", "yes"])
    assert first == third != second
    assert "3 prompts lost the middle" in capsys.readouterr().err
    assert torch.tensor(judge.score(["a"] * 2, ["b" * 400, ""])).isfinite().all()
    assert "1 answer lost the middle" in capsys.readouterr().err
    turns = [[{"role": role, "content": "a</s>b"}] for role in ("user", "assistant")]
    (rendered,) = judge._judging.renderer.judged(turns[0], turns[1:], limit=60)
    assert rendered.tokens.count(1) == (2 if name == "roberta" else 1)


def test_the_command_scores(classifier, capsys):
    assert main(["score", str(classifier), "so", " good", " bad", "--reward-label", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == Model(classifier).score(["so"] * 2, [" good", " bad"], reward_label=1)


@pytest.mark.parametrize("name", ["t5", "bart", "gpt_neo", "bert"])
def test_recomputed_activations_change_nothing(tiny, monkeypatch, name):
    plain, plan = tiny(name).finetune(PAIRS, "reward", max_steps=2), preparation.plan_memory
    monkeypatch.setattr(
        preparation, "plan_memory", lambda own, *rest: own.network.recompute_activations() or plan(own, *rest)
    )
    assert losses(tiny(name).finetune(PAIRS, "reward", "lora", "again", max_steps=2)) == pytest.approx(losses(plain))


def test_an_empty_answer_alone_is_read_as_the_end_token(tmp_path):
    folder = save_model("gpt2", tmp_path / "one", kind=AutoModelForSequenceClassification, num_labels=1, pad_token_id=1)
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([[1]])).logits.item()
    assert Model(folder).score("a", "", reward_input="answer") == pytest.approx([expected], abs=1e-5)


def test_answers_that_differ_only_in_what_the_model_does_not_read_are_counted(tiny, capsys):
    chosen, rejected = ([{"role": "assistant", "content": "a", "reasoning_content": why}] for why in "xy")
    tiny("roberta").finetune([*PAIRS, {"prompt": "p", "chosen": chosen, "rejected": rejected}], "reward", max_steps=1)
    assert "In 1 training row, two answers are the same to this model, first at data, row 7" in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["lora", "full_param"])
@pytest.mark.parametrize("name", ["llama", "t5", "classifier"])
def test_a_model_in_memory_becomes_the_reward_model_that_its_folder_does(tiny_folder, classifier, name, algo):
    kinds = {
        "llama": AutoModelForCausalLM,
        "t5": AutoModelForSeq2SeqLM,
        "classifier": AutoModelForSequenceClassification,
    }
    folder = classifier if name == "classifier" else tiny_folder(name)
    network = kinds[name].from_pretrained(folder)
    before = copy.deepcopy(network.state_dict())
    live, stored = (
        model.finetune(PAIRS, "reward", algo, max_steps=2)
        for model in (Model.from_transformers(network), Model(folder))
    )
    assert live.score(PROMPTS, ANSWERS) == pytest.approx(stored.score(PROMPTS, ANSWERS), abs=1e-4)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_a_classifier_in_memory_scores_as_it_is_at_each_call(tiny, classifier):
    sentiment = pipeline("text-classification", str(classifier), device="cpu")
    live, (stored,) = Model.from_transformers(sentiment), Model(classifier).score("so", " good", reward_label=1)
    assert live.score("so", " good", reward_label=1) == pytest.approx([stored], abs=1e-5)
    sentiment.model.classifier.bias.data += 1
    assert live.score("so", " good", reward_label=1) == pytest.approx([stored + 1], abs=1e-5)
    assert tiny().finetune(PAIRS, "ppo", reward=live, reward_label=1, max_steps=1, max_tokens=2).history
    with pytest.raises(InputError, match="writes no text"):
        live.generate("a")
