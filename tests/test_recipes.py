import json
from pathlib import Path

import pytest
from tiny import colour_rows, save_model

import tutelage
from tutelage import Data, InputError, Model
from tutelage.cli import main
from tutelage.jobs.open_model import OpenModel
from tutelage.recipes.reading import typed_settings
from tutelage.tasks.morality import bank
from tutelage.training.loop import Loop

RECIPE = """\
settings:
  lr: 1e-3
  tokens: 3
steps:
  rows:
    do: data
    from: rows.jsonl
    hold_out: 0.25
  first:
    do: sft
    model: base
    data: rows.train
    algo: full_param
    max-steps: 1
    lr: ${lr}
  second:
    do: grpo
    model: first
    data: rows.train
    reward: [[rouge, 1], [own.py:length, 0.5]]
    n: 2
    max_steps: 1
    max_tokens: ${tokens}
  scores:
    do: benchmark
    model: second
    task: rouge
    data: rows.test
    temperature: 1
    max_tokens: 3
    output: answers.csv
  kept: {do: save, model: second, name: mine}
  merged: {do: export, model: second, path: merged}
  page: {do: report, of: [first, second]}
"""


@pytest.fixture
def work(monkeypatch):
    """What has been trained, and whether any model was asked."""
    save_model("llama", Path("base"))
    Data(colour_rows(8)).save("rows.jsonl")
    Path("own.py").write_text("def length(prompts, answers, rows):\n    return [len(set(each)) for each in answers]\n")
    Path("plan.yaml").write_text(RECIPE)
    done, train, load = [], Loop.run, OpenModel.network_for
    monkeypatch.setattr(Loop, "run", lambda loop, *rest: done.append(loop.options.stage) or train(loop, *rest))
    monkeypatch.setattr(OpenModel, "network_for", lambda *given: done.append("asked") or load(*given))
    return done


def test_a_rerun_does_only_what_changed(work):
    def run(**settings):
        work.clear()
        results = tutelage.run("plan.yaml", settings)
        assert Model("mine").history == results["second"].history
        assert Model("merged").logprobs("a", "b") == pytest.approx(results["second"].logprobs("a", "b"), abs=1e-4)
        assert [row["predict"] for row in Data("answers.csv")] == [row["predict"] for row in results["scores"].rows]
        return results, [each for each in work if each != "asked"]

    first, trained = run()
    assert trained == ["sft", "grpo"]
    assert first["page"].is_file()
    work.clear()
    assert tutelage.run("plan.yaml")["scores"] == first["scores"]
    assert work == []
    assert run(tokens=4)[1] == ["grpo"]
    assert run(lr=0.1)[1] == ["sft", "grpo"]  # though an adapter rests on the first run's model
    assert run()[1] == []
    Path("own.py").write_text(Path("own.py").read_text().replace("set(each)", "each"))
    assert run()[1] == ["grpo"]
    Data(colour_rows(9)).save("rows.jsonl")
    assert run()[1] == ["sft", "grpo"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    temperature", "    temprature", r"line 29 \(step 'scores'\).*Did you mean 'temperature'"),
        ("do: grpo", "do: gpro", r"line 17 .*Did you mean 'grpo'"),
        ("model: first", "model: frist", r"line 18 .*Did you mean 'first'"),
        ("rows.test", "rows.tset", "Did you mean 'rows.test'"),
        ("rows.test", "rows", r"Use rows\.train or rows\.test"),
        ("    hold_out: 0.25\n", "", "has no train split"),
        ("model: base", "model: second", "later step"),
        ("model: first", "model: rows", "gives data, and a language model is needed"),
        ("[rouge, 1]", "[first, 1]", "a reward model is needed"),
        ("own.py:length", "own.py:lenght", "Did you mean 'length'"),
        ("task: rouge", "task: rogue", r"line 27 .*Did you mean 'rouge'"),
        ("task: rouge", "task: choice", "no effect with the task choice"),
        ("    task: rouge\n", "", "task is missing"),
        ("n: 2", "n: 1", "Raise n"),
        ("n: 2", "n: many", r"line 21 .*n cannot be 'many'"),
        ("n: 2", "n: 2\n    n: 3", "line 22: .*duplicate key"),
        ("n: 2", "\tn: 2", "not valid YAML"),
        ("n: 2", "n: !!python/object/apply:os.getcwd []", "n cannot be|plain values"),
        ("do: sft", "do: dpo", "needs the columns"),
        ("${tokens}", "${token}", "Did you mean 'tokens'"),
        ("name: mine", "name: ../mine", "cannot be a name"),
        ("path: merged", "path: merged, quantization: q8_0", "quantization"),
        ("path: merged", "path: rows.jsonl", "exists"),
        ("path: merged", "path: rows.jsonl/merged", "no folder that takes files"),
        ("path: merged", "path: merged, precision: int4", "cannot be exported"),
        ("path: merged", "path: answers.csv", "'scores' writes .* too"),
        ("n: 2", "n: 2\n    template_type: chatmll", "Did you mean 'chatml'"),
        ("[first, second]", "[]", "of is missing"),
        ("answers.csv", "rows.jsonl", "did not write it"),
        ("second]}", "second], path: page.txt}", r"ends in \.html"),
        ("steps:\n  rows", "step:\n  rows", "Did you mean 'steps'"),
        ("lr: 1e-3", "lr: &a [*a]", "nested more than|cannot be"),
    ],
)
def test_a_fault_anywhere_shows_before_any_work(work, old, new, message):
    assert old in RECIPE
    Path("plan.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(InputError, match=message):
        tutelage.run("plan.yaml")
    assert work == []
    assert not Path("output").exists()


def test_a_recipe_replaces_only_what_it_wrote(work):
    Model("base").save_permanent("mine")
    with pytest.raises(InputError, match="mine"):
        tutelage.run("plan.yaml")
    assert work == []
    assert Model("mine").logprobs("a", "b") == Model("base").logprobs("a", "b")


def test_a_rerun_keeps_what_was_changed_since(work):
    tutelage.run("plan.yaml")
    Path("answers.csv").write_text("edited")
    with pytest.raises(InputError, match=r"answers\.csv has changed since"):
        tutelage.run("plan.yaml")
    Path("answers.csv").unlink()
    Path("merged/README.md").write_text("licence")
    with pytest.raises(InputError, match=r"README\.md has been edited"):
        tutelage.run("plan.yaml", {"tokens": 2})
    Model("base").save_permanent("mine", forced_rewrite=True)
    with pytest.raises(InputError, match="mine has changed since"):
        tutelage.run("plan.yaml")


def test_a_model_that_gguf_cannot_hold_is_refused_before_it_is_trained(work):
    save_model("mixtral", Path("base"))
    Path("plan.yaml").write_text(RECIPE.replace("path: merged", "path: merged, format: gguf"))
    with pytest.raises(InputError, match="mixtral"):
        tutelage.run("plan.yaml")
    assert work == []


def test_values_are_read_as_people_mean_them(work, capsys):
    typed = ["a=1e-3", "b=007", "c=no", "d=[1, x]", "e=a: b.csv", "f=null", "g={dialogue}", "h=.", "i=12"]
    assert list(typed_settings(typed).values()) == [
        0.001,
        "007",
        "no",
        [1, "x"],
        "a: b.csv",
        None,
        "{dialogue}",
        ".",
        12,
    ]
    Data([{"price": "5", "answer": "no"}]).save("prices.csv")
    step = (
        "{do: benchmark, model: base, task: choice, data: prices.csv, prompt: 'Is ${price} ${x}?', choices: [yes, no]}"
    )
    Path("plan.yaml").write_text(f"\ufeffsettings: {{x: much}}\r\nsteps:\r\n  asked: {step}\r\n")
    assert main(["run", "plan.yaml", "--set", "x=cheap", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["asked"]["record"]["prompt"][0]["content"] == "Is $5 cheap?"
    assert main(["run", "plan.yaml", "--set", "y=1"]) == main(["run", "plan.yml"]) == main(["run", "morals"]) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("no setting 'y'", "Did you mean 'plan.yaml'", "--set data=VALUE"))


def shipped(name, tiny_folder):
    rows = colour_rows(20)
    Data([{"dialogue": row["prompt"], "summary": row["response"]} for row in rows]).save("talks.csv")
    Data([{"problem": f"{number} + 1?", "answer": number + 1} for number in range(3)]).save("sums.jsonl")
    Path("corpus").mkdir()
    for split in ("train", "valid", "test"):
        Path("corpus", f"{split}.txt").write_text("".join(f"{row['prompt']} {row['response']}\n" for row in rows * 3))
    return {
        "summarizer": f"talks=talks.csv model={tiny_folder('t5')} judge={tiny_folder('bert')} steps=1 max_tokens=4",
        "tiny-gpt": "corpus=corpus instructions=rows.jsonl layers=1 width=32 context=64 vocab_size=300 steps=2",
        "math": "model=base problems=sums.jsonl max_tokens=4 prices=[1,2]",
        "morals": "model=base data=rows.jsonl steps=1",
    }[name].split()


@pytest.mark.parametrize("name", ["summarizer", "tiny-gpt", "math", "morals"])
def test_a_shipped_recipe_runs_and_a_copy_of_it_reruns_without_work(name, work, tiny_folder, monkeypatch, capsys):
    few = bank.read_bank(None)[::20]
    monkeypatch.setattr(bank, "_own_questions", lambda: few)
    settings = [part for each in shipped(name, tiny_folder) for part in ("--set", each)]
    assert main(["run", name, "--dry-run", *settings]) == 0
    assert work == []
    assert main(["run", name, *settings]) == 0
    first = capsys.readouterr().out
    assert "95%" in Path("output/reports", f"{name}-page.html").read_text()
    assert main(["run", name, "--print"]) == 0
    Path(f"{name}.yaml").write_text(capsys.readouterr().out)
    work.clear()
    assert main(["run", f"{name}.yaml", *settings]) == 0
    assert (capsys.readouterr().out, work) == (first, [])
