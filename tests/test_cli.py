import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import colour_rows

from tutelage import Data, Model
from tutelage.cli import main
from tutelage.cli.flags import unescaped

MAPPING = ["--prompt", r"Colour of\n{item}", "--response", "colour"]


@pytest.fixture
def run(capsys, tiny_folder):
    rows = [{"item": row["prompt"], "colour": row["response"]} for row in colour_rows()]
    Data("rows", data_content=rows).save("rows.csv")
    Path("tiny").symlink_to(tiny_folder("llama"))

    def command(*arguments):
        capsys.readouterr()
        return main(arguments), *capsys.readouterr()

    return command


def test_the_main_job_runs_from_a_csv(run):
    options = ["--algo", "full_param", "--max-steps", "90", "--lr", "0.01", "--template-type", "plain"]
    schedule = ["--lr-scheduler-kwargs", '{"warmup_steps": 2}', "--no-save-checkpoints"]
    assert run("finetune", "tiny", "rows.csv", "--name", "colours", *options, *schedule, *MAPPING)[:2] == (
        0,
        "colours\n",
    )
    assert [row["lr"] for row in Model("colours").history[:2]] == [0.005, 0.01]
    assert run("generate", "colours", "Colour of\nx1 is b", "Colour of\nxx2 is c") == (0, "green\n\nblue\n", "")
    assert run("generate", "colours", "Colour of\nx1 is b", "--stop", "ee", "--stop", "z")[1] == "gr\n"
    assert run("generate", "colours", "Colour of\nx1 is b", "--stream") == (0, "green\n", "")
    red, green = json.loads(run("logprobs", "colours", "Colour of\nx1 is b", "red", "green", "--json")[1])
    assert red < -2 < green

    status, out, _ = run("benchmark", "colours", "exact_match", "rows.csv", "--end", "6", "--json", *MAPPING)
    assert (status, json.loads(out)["metrics"], json.loads(out)["count"]) == (0, {"accuracy": 1}, 6)
    assert run("inference", "colours", "rows.csv", "--output", "answers.jsonl", *MAPPING)[:2] == (0, "")
    assert [row["predict"] for row in Data("answers.jsonl")] == [row["colour"] for row in Data("rows.csv")]
    printed = run("inference", "colours", "rows.csv", *MAPPING)[1]
    assert list(map(json.loads, printed.splitlines())) == list(Data("answers.jsonl"))
    out = run("inference", "colours", "rows.csv", "--name", "kept", "--output", "kept.json", "--json", *MAPPING)[1]
    assert (json.loads(out)["rows"], list(Data("kept.json"))) == (24, list(Data("kept")))


def test_data_shows_and_writes_what_was_understood(run):
    status, out, _ = run("data", "rows.csv", "--json", "--output", "chats.jsonl", *MAPPING)
    assert (status, json.loads(out)["rows"]) == (0, 24)
    assert Data("chats.jsonl")[0]["messages"][0] == {"role": "user", "content": "Colour of\n0 is a"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["finetune", "tiny", "absent.csv"], 2, "absent.csv"),
        (["finetune", "tiny", "rows.csv"], 2, "'item', 'colour'"),
        (["finetune", "tiny", "rows.csv", "--prompt", "{itme}", "--response", "colour"], 2, "{item}"),
        (["finetune", "./absent", "rows.csv", *MAPPING], 2, "no model './absent'"),
        (["finetune", "tiny", "rows.csv", "--lr", "0", *MAPPING], 2, "lr cannot be 0"),
        (["finetune", "tiny", "rows.csv", "--epoch", "2"], 2, "--epoch"),
        (["finetune", "tiny", "rows.csv", "--lr-scheduler-kwargs", "{x"], 2, "not JSON"),
        (["finetune", "tiny", "rows.csv", "--lora-targets", "qproj", *MAPPING], 2, "Did you mean 'q_proj'"),
        (["finetune", "tiny", "rows.csv", "--algo", "full_param", "--lr", "1000", *MAPPING], 1, "diverged"),
        (["benchmark", "tiny", "rogue", "rows.csv", *MAPPING], 2, "Did you mean 'rouge'"),
        (["generate", "tiny", "a", "--n", "2"], 2, "Set a temperature"),
        (["generate", "tiny", "a", "b", "--stream"], 2, "Give one prompt"),
        (["generate", "tiny", "a", "--stream", "--json"], 2, "leave out --json"),
        (["finetune", "tiny", "rows.csv", "--precision", "int4", *MAPPING], 2, "int4 is for sampling only"),
        (["generate", "tiny", "a", "--device", "cuda:99"], 2, "no device"),
        (["inference", "tiny", "rows.csv", "--output", "rows.csv", "--forced-rewrite", *MAPPING], 2, "own file"),
    ],
)
def test_a_fault_is_one_message_and_a_status(run, arguments, status, message):
    found, out, err = run(*arguments)
    assert (found, out, err.count("Error: ")) == (status, "", 1)
    assert message in err


def test_an_existing_output_is_replaced_only_when_asked(run):
    Path("kept.jsonl").write_text("precious")
    assert run("data", "rows.csv", "--output", "kept.jsonl", *MAPPING)[0] == 2
    assert Path("kept.jsonl").read_text() == "precious"
    assert run("data", "rows.csv", "--output", "kept.jsonl", "--forced-rewrite", *MAPPING)[0] == 0
    assert len(Data("kept.jsonl")) == 24


def test_a_typed_newline_is_one_but_latex_stays():
    assert unescaped(r"Sum:\n\n{a}\nanswer \neq \nu \\n") == "Sum:\n\n{a}\nanswer \\neq \\nu \\n"


def test_help_and_making_a_model_do_not_import_torch(tiny_folder):
    script = (
        "import sys, tutelage, tutelage.cli; tutelage.cli.main(['finetune', '--help']); tutelage.Data;"
        f"tutelage.Model({str(tiny_folder('llama'))!r}); print({{'torch', 'transformers'}} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--lora-rank" in out
    assert out.endswith("set()\n")
