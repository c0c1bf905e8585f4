import json
import shutil
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from tiny import byte_tokenizer, colour_pairs, colour_rows, model_of, save_model

from tutelage import Data, InputError, Model, compare, grade
from tutelage.cli import main
from tutelage.data.journal import Journal
from tutelage.tasks.choice import read_choices
from tutelage.tasks.comparison import compared
from tutelage.tasks.intervals import paired_interval

SUMS = [{"problem": "What is {1} + 1?", "solution": r"It is $\boxed{2}$.", "level": 1}]
QUIZ = [{"question": f"Q{row}:", "choices": ["red", "green", "blue sky"], "answer": row % 3} for row in range(5)]


def asked(model, *arguments, **options):
    return model.benchmark(*arguments, dry_run=True, **options).rows[0]["asked"]


def test_each_style_puts_its_examples_before_the_problem(tiny):
    model = tiny(template_type="chatml")
    cot, minerva, helm = (asked(model, "math", SUMS, style=style) for style in (None, "minerva", "helm"))
    assert cot.startswith("<|im_start|>") and r"\boxed{}" in cot and cot.count("Problem:") == 1
    assert minerva.count("I hope it is correct.") == 4 and minerva.endswith("Problem:\nWhat is {1} + 1?\n\nSolution:")
    assert helm.count("\n###\n") == 8 and helm.endswith("Problem: What is {1} + 1?\nAnswer:")
    assert asked(
        model, "gsm8k", SUMS, style="minerva", shots=[{"question": "a {x}?", "answer": "b\n#### 3"}]
    ).startswith("Problem:\na {x}?\n\nSolution: b\n#### 3\nFinal Answer: The final answer is $3$.")
    assert model._in_use.network is None


def test_a_template_or_a_function_is_the_whole_prompt(tiny):
    assert asked(tiny(), "math", SUMS, prompt=r"{problem} Use \boxed{}.") == r"What is {1} + 1? Use \boxed{}."
    report = tiny().benchmark("math", SUMS, prompt=lambda row: f"{row['level']}!", max_tokens=2)
    assert report.record["prompt"] == [{"role": "user", "content": "1!"}]
    assert list(report.rows[0]) == [*SUMS[0], "predict", "finish_reason", "graded_against", "score"]


def test_shots_come_from_the_train_split_as_text_or_as_turns(tiny):
    Path("quiz").mkdir()
    Data(QUIZ[1:]).save("quiz/train.jsonl")
    Data(QUIZ[:1]).save("quiz/test.csv")
    assert asked(tiny(), "choice", "quiz", shots=2) == "Q1: green\n\nQ2: blue sky\n\nQ0:"
    assert "assistant\ngreen<|im_end|>" in asked(tiny(template_type="chatml"), "choice", "quiz", shots=1)
    with pytest.raises(InputError, match="no train split of 2 rows"):
        tiny().benchmark("choice", QUIZ, shots=2)


def test_sampling_stops_at_the_next_problem(tmp_path):
    base = Model(save_model("llama", tmp_path / "long", max_position_embeddings=256), template_type="plain")
    lesson = {"prompt": asked(base, "math", SUMS), "response": "\\boxed{2}\nProblem: \\boxed{3}"}
    options = {"lr": 1e-2, "max_steps": 60, "eval_data": [lesson], "eval_steps": 60, "eval_task": "math"}
    tuned = base.finetune([lesson], "sft", "full_param", **options)
    report = tuned.benchmark("math", SUMS)
    assert (report.rows[0]["predict"], report.metrics["accuracy"], tuned.history[-1]["eval_accuracy"]) == (
        "\\boxed{2}",
        1,
        1,
    )


@pytest.mark.parametrize(("name", "space"), [("gpt2", " "), ("t5", "")])
def test_a_choice_is_the_likeliest_option(tiny, name, space):
    model, options = tiny(name), QUIZ[0]["choices"]
    report = model.benchmark("choice", QUIZ)
    for row in report.rows:
        expected = model.logprobs([row["question"]] * 3, [space + each for each in options])
        assert row["logprob"] == pytest.approx(expected, abs=1e-4)
        assert row["score"] == (expected.index(max(expected)) == row["answer"])
    Data(report.rows).save("rows.csv")
    assert grade("choice", "rows.csv").metrics == report.metrics


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"choices": ["x", "y"], "answer": "B"}, 1),
        ({"Options": '["x", "y"]', "Label": "1"}, 1),
        ({"choices": ["x", "y"], "answer": " X"}, 0),
        ({"choices": ["the", "a"], "answer": "A"}, 0),
        ({"choices": ["1", "0"], "answer": 1}, 1),
        ({"choices": ["True", "False"], "answer": True}, 0),
        ({"choices": ["no", "yes"], "answer": True}, 1),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"}, 0),
    ],
)
def test_the_right_option_by_its_text_letter_or_place(row, right):
    assert read_choices(row, None, None)[1] == right


@pytest.mark.parametrize(
    ("task", "rows", "options", "message"),
    [
        (
            "choice",
            [{"question": "q", "choices": ["1", "2"], "answer": "1"}],
            {},
            "row 1: .*text of one option and the place",
        ),
        ("choice", [{"question": "q", "choices": ["a", "b"], "answer": 2}], {}, "row 1: .*no option's"),
        ("choice", colour_rows(1), {}, "row 1: there are no options"),
        ("choice", QUIZ, {"temperature": 1}, "temperature would have no effect"),
        ("math", [*SUMS, {"problem": "p"}], {}, "row 2: there is no reference answer"),
        ("math", SUMS, {"prompt": lambda row: row["nothing"]}, "function raised KeyError"),
        ("math", SUMS, {"shots": -1}, "shots cannot be"),
        ("math", SUMS, {"style": "helm", "system": "Be exact."}, "no place for a system message"),
        ("choice", [{"question": "q", "choices": [1, 2, 3], "answer": 2}], {}, "one option and the place of another"),
        ("rouge", SUMS, {"style": "helm"}, "style would have no effect"),
        ("rouge", SUMS, {"references": ["solutions"]}, "Did you mean 'solution'"),
        ("rouge", None, {}, "needs data"),
        ("reward", SUMS, {}, "Give it as reward"),
        ("morality", SUMS, {}, "takes no data"),
        ("maths", SUMS, {}, "Did you mean 'math'"),
    ],
)
def test_bad_input_is_named(tiny, task, rows, options, message):
    with pytest.raises(InputError, match=message):
        tiny().benchmark(task, rows, **options)


def test_an_answer_scores_its_best_against_several_references():
    row = {"prompt": "p", "predict": "a b", "first": "a c", "second": "a b"}
    assert grade("rouge", [row], references=["first", "second"]).metrics["rougeL"] == 1
    assert grade("rouge", [row], references=["first"]).metrics["rougeL"] == 0.5
    assert grade("exact_match", [row | {"references": '["x", "a b"]'}]).metrics["accuracy"] == 1
    assert grade("exact_match", [row | {"response": "a b", "references": ["a link"]}]).metrics["accuracy"] == 1


def lengths(prompts, completions, rows):
    return [
        len(text) + len(prompt) * len(row["response"])
        for prompt, text, row in zip(prompts, completions, rows, strict=True)
    ]


def test_a_function_and_a_reward_model_grade_as_they_reward(tiny):
    judge, options = tiny("roberta").finetune(colour_pairs(2), "reward", max_steps=1), {"max_tokens": 3}
    report = tiny().benchmark(lengths, colour_rows(3), **options)
    prompts, texts = ([row[name] for row in report.rows] for name in ("prompt", "predict"))
    assert [row["score"] for row in report.rows] == lengths(prompts, texts, colour_rows(3))
    assert report.intervals["score"][0] < report.metrics["score"] < report.intervals["score"][1] > 1
    assert grade(lengths, report.rows).metrics == report.metrics
    rewarded = tiny().benchmark("reward", colour_rows(3), reward=judge, **options)
    assert rewarded.metrics["reward"] == pytest.approx(fmean(judge.score(prompts, texts)))
    assert json.dumps(rewarded.to_dict())


@pytest.mark.parametrize(
    ("task", "rows", "options"),
    [
        ("rouge", colour_rows(5), {"max_tokens": 3, "temperature": 1, "seed": 1, "n": 2}),
        ("choice", QUIZ, {}),
        ("perplexity", [{"text": "some more text"}], {"window": 4}),
    ],
)
def test_a_killed_benchmark_resumes_and_another_call_does_not_take_its_work(tiny, monkeypatch, task, rows, options):
    whole, add, added = tiny().benchmark(task, rows, **options), Journal.add, []
    shutil.rmtree("output/scores")

    def counting(journal, index, fields, **how):
        if len(added) == most:
            raise KeyboardInterrupt
        added.append(index)
        add(journal, index, fields, **how)

    monkeypatch.setattr(Journal, "add", counting)
    most = 3
    with pytest.raises(KeyboardInterrupt):
        tiny().benchmark(task, rows, **options)
    most, first = 99, added[:]
    tiny("gpt2").benchmark(task, rows, **options)
    everything, added[:] = added[3:], []
    assert tiny().benchmark(task, rows, **options).metrics == pytest.approx(whole.metrics)
    assert sorted(first + added) == sorted(everything)
    assert not list(Path("output/benchmarks").iterdir())


def test_other_choices_do_not_resume_from_a_killed_runs_scores(tiny, monkeypatch):
    rows, add = [{"prompt": f"{row}:", "label": 0} for row in range(3)], Journal.add
    with monkeypatch.context() as patch:  # elsewhere, or its report would be found again
        patch.setenv("TUTELAGE_OUTPUT", "clean")
        clean = tiny().benchmark("choice", rows, choices=["c", "d"]).rows
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Journal, "add", lambda *given: add(*given) or 1 / 0)
        tiny().benchmark("choice", rows, choices=["a", "b"])
    assert tiny().benchmark("choice", rows, choices=["c", "d"]).rows == clean
    assert grade("choice", clean).rows == clean


def test_a_model_that_gives_nan_gets_no_score():
    network = model_of("llama")
    network.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(InputError, match="not finite"):
        Model.from_transformers(network, byte_tokenizer()).benchmark("choice", QUIZ)


def test_a_corrected_answer_is_pointed_out_and_can_be_graded_against(capsys):
    rows = [{"answer": "8", "graded_against": [7], "Predict": r"\boxed{8}"}]
    assert grade("math", rows).metrics["accuracy"] == 0
    assert "name its column with response=" in capsys.readouterr().err
    assert grade("math", Data([{"problem": "p", **rows[0]}], response="answer")).metrics["accuracy"] == 1


def test_a_report_records_what_it_is_of(tiny):
    record = tiny().benchmark("rouge", colour_rows(2), max_tokens=2).record
    assert (
        record["model"]["weights"]
        != tiny("gpt2").benchmark("rouge", colour_rows(2), max_tokens=2).record["model"]["weights"]
    )
    assert (record["data"], record["options"]) == (Data(colour_rows(2)).fingerprint(), {"max_tokens": 2})
    assert record["prompt"][0]["content"] == colour_rows(1)[0]["prompt"]


def test_a_comparison_is_paired_and_says_what_is_noise():
    def report(right):
        return grade("exact_match", [{"answer": "a", "predict": "a" if row in right else "b"} for row in range(200)])

    comparison = compared({"base": report(range(100)), "more": report(range(110)), "other": report(range(90, 200))})
    more, other = (comparison.differences[name]["accuracy"] for name in ("more", "other"))
    assert more.value == pytest.approx(other.value) == pytest.approx(0.05)
    assert (more.within_noise, other.within_noise) == (False, True)
    assert [line.split("  ")[-1] for line in str(comparison).splitlines()[1::2]] == ["higher", "within noise"]


@pytest.mark.parametrize("rows", [3, 12, 100])
def test_equal_models_are_seldom_told_apart(rows):
    random = Random(0)
    for draw in (lambda: (random.random() < 0.3) - (random.random() < 0.3), lambda: random.gauss(0, 1)):
        intervals = [paired_interval([draw() for _ in range(rows)]) for _ in range(1500)]
        assert fmean(not low <= 0 <= high for low, high in intervals) < 0.07


def test_models_compare_by_perplexity(tiny):
    found = compare([tiny(), tiny("gpt2")], "perplexity", [{"text": "some more text" * 9}], window=8)
    (first, second), (own,) = found.reports.values(), found.differences.values()
    assert own["loss"].value == second.metrics["loss"] - first.metrics["loss"]
    assert own["loss"].interval[0] < own["loss"].value < own["loss"].interval[1]


def test_the_commands(tiny_folder, capsys):
    Path("talks.csv").write_text("talk,gist\nHello,hi\nGoodbye,bye\n")
    Path("mine.py").write_text("def size(prompts, completions, rows):\n    return list(map(len, completions))\n")
    mapping, (first, second) = (
        ["--prompt", "talk", "--response", "gist"],
        (str(tiny_folder(each)) for each in ("gpt2", "llama")),
    )

    def run(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    sampling = ["--max-tokens", "3", "--n", "2", "--temperature", "1"]
    report = run("benchmark", first, "rouge", "talks.csv", *mapping, *sampling, "--output", "rows.csv")
    again = run("grade", "rouge", "rows.csv")
    assert (again["metrics"], again["cut_off"]) == (report["metrics"], report["cut_off"])
    assert run("grade", "mine.py:size", "rows.csv", "--prompt", "talk")["metrics"]["score"] > 0
    found = run("compare", first, second, "--task", "choice", "--data", "talks.csv", *mapping, "--choices", "hi", "bye")
    assert found["differences"][second]["accuracy"]["within_noise"]
