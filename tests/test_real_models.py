"""The main paths on small real models."""

import re
from pathlib import Path

import pytest
from tiny import answer_elsewhere, load_elsewhere, losses
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.plain_perplexity import perplexity
from tutelage import Data, InputError, Model
from tutelage.demo import BASE_MODEL, run_demo

T5 = "google/flan-t5-small"
ROWS = [
    {"prompt": "My parcel is late. Topic: ", "response": "late delivery"},
    {"prompt": "I was charged twice. Topic: ", "response": "wrong bill"},
]


def test_the_demo_raises_the_score(capsys):
    run_demo(training_rows=160, held_out_rows=12)
    before, after = map(int, re.findall(r"(?:before|after) +(\d+)%", capsys.readouterr().out))
    assert after >= before + 50


@pytest.mark.parametrize(
    ("name", "algo", "template"),
    [
        (BASE_MODEL, "lora", "auto"),
        ("HuggingFaceTB/SmolLM2-135M", "lora", "chatml"),  # has the template's tokens, untrained
        ("distilbert/distilgpt2", "full_param", "auto"),
        (T5, "lora", "auto"),
        (T5, "full_param", "auto"),  # its configuration calls the head tied, and it is not
    ],
)
def test_a_tuned_model_stops_and_answers_alike_in_transformers(name, algo, template):
    model = Model(name, template_type=template, precision="fp32")
    tuned = model.finetune(ROWS, "sft", algo, max_steps=24, save_checkpoints=False)
    elsewhere = load_elsewhere(tuned)
    for row, (answer,) in zip(ROWS, tuned.generate([row["prompt"] for row in ROWS], max_tokens=12), strict=True):
        assert (answer.text, answer.finish_reason) == (row["response"], "stop")
        assert answer_elsewhere(*elsewhere, row["prompt"], 12)[0] == answer.token_ids


def test_answers_that_t5_cannot_spell_are_refused():
    with pytest.raises(InputError, match=r"row 1: .*cannot write.*braces"):
        Model(T5).finetune([{"prompt": f"Order {number}", "response": f'{{"order": {number}}}'} for number in range(4)])


def test_a_stray_unknown_character_is_counted(capsys):
    Model(T5).finetune([*ROWS, {"prompt": "{Snow}?", "response": "yes\n☃"}], max_steps=1, save_checkpoints=False)
    notices = capsys.readouterr().err
    assert "1 token of the training answers will be learnt as <unk>" in notices
    assert "In 1 training prompt, the model reads" in notices
    assert "In 1 training answer, line breaks become spaces" in notices


def test_the_first_loss_on_dialogsum_is_trls(test_data):
    """2.06365 is what TRL 1.21 logs for these rows in fp32."""
    prompt = "Summarize the following conversation.\n\n{dialogue}\n\nSummary: "
    talks = Data(test_data / "dialogsum" / "train.jsonl", prompt=prompt, response="summary")
    short = talks[:20].transform(lambda row: row if len(row["dialogue"]) < 1300 else None)[:8]
    tuned = Model(BASE_MODEL, precision="fp32").finetune(short, max_steps=1, save_checkpoints=False)
    assert losses(tuned) == pytest.approx([2.06365], abs=2e-5)


QUESTIONS = [
    "The capital of France is",
    "Translate to German: My brother bought three green apples at the market yesterday, and ate them all.",
    "The capital of France is a city that",
    "Why?",
]


@pytest.mark.parametrize("name", ["openai-community/gpt2", BASE_MODEL, T5])
def test_greedy_and_beam_answers_are_transformers_own(name, monkeypatch):
    model, tokenizer = Model(name, precision="fp32"), AutoTokenizer.from_pretrained(name)
    network = (AutoModelForSeq2SeqLM if name == T5 else AutoModelForCausalLM).from_pretrained(name, dtype="float32")
    end = network.generation_config.eos_token_id

    def theirs(prompt, beams, n):
        inputs = tokenizer(prompt, return_tensors="pt")
        rows = network.generate(**inputs, max_new_tokens=14, num_beams=beams, num_return_sequences=n, pad_token_id=end)
        rows = rows[:, 1 if name == T5 else inputs["input_ids"].shape[1] :].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    def ours(prompts, beams, n):
        found = model.generate(prompts, raw=True, max_tokens=14, num_beams=beams, n=n)
        return [[answer.token_ids for answer in answers] for answers in found]

    expected = {search: [theirs(prompt, *search) for prompt in QUESTIONS] for search in ((1, 1), (3, 2))}
    for search, answers in expected.items():
        assert ours(QUESTIONS, *search) == answers
    model.unload()
    monkeypatch.setattr("tutelage.engines.native.spare_tokens", lambda _: 60)
    monkeypatch.setattr("tutelage.engines.scheduler._STEPS_AHEAD", 0)
    for search, answers in expected.items():
        assert ours(QUESTIONS[::-1], *search) == answers[::-1]


def test_gpt2s_perplexity_is_that_of_plain_transformers(test_data):
    text = Path("start.txt")
    text.write_text((test_data / "pretrain/wikitext-2/test.txt").read_text("utf-8")[:4000], "utf-8")
    report = Model("openai-community/gpt2", precision="fp32").benchmark("perplexity", text, window=256, stride=192)
    # Ours also scores the first token, and has one more token of context.
    parts = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert report.metrics["perplexity"] == pytest.approx(
        perplexity(*parts, text.read_text("utf-8"), 256, 192), rel=0.02
    )
