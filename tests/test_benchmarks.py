"""The harness's logic. Nothing here is timed, and no peer runs."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import __main__ as command
from benchmarks.errors import BenchmarkError
from benchmarks.processes import run_worker
from benchmarks.search import search
from benchmarks.sides import Side
from benchmarks.training import contest
from benchmarks.training.jobs import JOBS
from benchmarks.training.results import Result, TrainingRun, loss_tolerances
from benchmarks.workers.counting import Counter, Tokens
from benchmarks.workers.protocol import Work


@pytest.fixture
def data(tmp_path):
    rows = [{"dialogue": "x" * (1300 if index % 2 else 1299), "summary": str(index)} for index in range(90)]
    (tmp_path / "dialogsum").mkdir()
    (tmp_path / "dialogsum" / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


class StandInWorkers:
    """Ours takes 2 s a step. The peer is fastest with plain Trainer and micro-batches of 4, at 5 s."""

    def __init__(self):
        self.turns, self.our_loss = [], 2.0

    def __call__(self, python, worker, request):
        if worker == "machine":
            rates = {"peak_flops": 1e9, "bytes_per_second": 1e9}
            return {"description": "A CPU", "device": "cpu", "precision": "fp32", "threads": 2, **rates}, 1, 1
        if worker == "limit":
            return {"seconds": 1.5}, 1, 1
        steps, settings = Work(**request["work"]).steps, request["settings"]
        self.turns.append(settings.get("trainer", "ours"))
        seconds, loss = 2, self.our_loss
        if worker == "train_peer":
            seconds, loss = 5 + abs(settings.get("micro_batch", 8) - 4) + 2 * (settings["trainer"] != "Trainer"), 2.0
        ends = [100 + seconds * step for step in range(steps)]
        return {"losses": [loss] * steps, "step_ends": ends, "peak_gpu_bytes": 0, "versions": {}}, 60, 3e9


@pytest.fixture
def workers(monkeypatch, data):
    workers = StandInWorkers()
    monkeypatch.setenv("TUTELAGE_TEST_DATA", str(data))
    monkeypatch.setattr(command, "peer_python", lambda: Path("python"))
    monkeypatch.setattr(command, "run_worker", workers)
    monkeypatch.setattr(contest, "run_worker", workers)
    return workers


def test_work_is_the_first_short_dialogues_with_a_warm_up_step(data):
    work = JOBS["sft-full"].work(data, steps=2, precision="fp32")
    assert work.steps == 3
    assert [row["summary"] for row in work.rows] == [str(index) for index in range(0, 48, 2)]
    with pytest.raises(BenchmarkError, match="45 rows that suit the job and 48 are needed"):
        JOBS["sft-full"].work(data, steps=5, precision="fp32")


def test_sides_take_turns_and_the_ratio_is_against_the_best(workers, capsys):
    assert command.main(["sft-full", "--rounds", "3", "--defaults"]) == 0
    assert workers.turns == ["ours", *["Trainer"] * 2, *["SFTTrainer"] * 2, *["ours", "Trainer"] * 2, "SFTTrainer"]
    output = capsys.readouterr().out
    assert "| `sft-full` | 2 | 7 | 3.50x | 3x | 75% | 3.0, 3.0 | 60, 60 | Trainer: micro_batch=2," in output
    assert "| SFTTrainer: defaults | 11 | 5.50x | 60.0 | 3.00 |" in output


def test_the_search_finds_what_the_short_list_lacks(workers, capsys):
    assert command.main(["sft-lora", "--search", "--json"]) == 0
    (job,) = json.loads(capsys.readouterr().out)["jobs"]
    assert (job["ratio"], job["peer_settings"]["trainer"], job["peer_settings"]["micro_batch"]) == (2.5, "Trainer", 4)


def test_differing_losses_fail_the_command(workers, capsys):
    workers.our_loss = 2.01
    assert command.main(["t5-lora"]) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_missing_data_is_named_before_any_side_runs(workers, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TUTELAGE_TEST_DATA", str(tmp_path / "elsewhere"))
    assert command.main(["sft-full"]) == 2
    assert "train.jsonl is missing" in capsys.readouterr().err
    assert not workers.turns


def test_the_search_builds_on_its_best_skips_failures_and_repeats_nothing():
    tried = []

    def seconds(settings):
        tried.append(settings)
        if settings["size"] == 8:
            raise BenchmarkError("out of memory")
        return abs(settings["size"] - 2) + 0.5 * ("eager" not in settings)

    ranked = search({"size": 1}, [[{"size": size} for size in (1, 2, 8)], [{"eager": True}]], seconds)
    assert ranked == [{"size": 2, "eager": True}, {"size": 2}, {"size": 1}]
    assert len(tried) == 4


@pytest.mark.parametrize(
    ("algo", "losses", "agree"),
    [
        ("full_param", [2.0001, 1.0], True),
        ("full_param", [2.0, 1.005], False),
        ("lora", [2.0, 1.005], True),
        ("lora", [2.01, 1.0], False),
        ("lora", [2.0, 1.1], False),
        ("lora", [2.0, float("nan")], False),
    ],
)
def test_every_run_must_agree_and_only_lora_may_drift(algo, losses, agree):
    expected = TrainingRun(losses=[2.0, 1.0], step_seconds=[1.0], seconds=1.0, process_seconds=1.0, peak_bytes=1)
    ours, peer = Side({}, [expected, replace(expected, losses=losses)]), Side({}, [expected])
    tolerances = loss_tolerances(algo, "fp32", 2)
    result = Result(job="job", model="model", target=3, ours=ours, peers=[peer], limit_seconds=1, tolerances=tolerances)
    assert result.sound is agree


def test_a_side_that_stops_early_is_refused():
    with pytest.raises(BenchmarkError, match="1 steps, not 3"):
        contest.read_run({"losses": [1.0]}, 1.0, 1, steps=3)


def test_a_failed_worker_shows_its_output():
    with pytest.raises(BenchmarkError, match=r"No module named benchmarks\.workers\.absent"):
        run_worker(Path(sys.executable), "absent", {})


def test_decoder_flops_count_a_shared_prefix_once():
    config = transformers.LlamaConfig(
        vocab_size=10, hidden_size=4, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    examples = [Tokens((1, 2, last), [2]) for last in (3, 4)]
    layer, keys_and_values, head = 4 * 16 + 3 * 32, 2 * 16, 40
    weights = 4 * (layer + keys_and_values) + 2 * (layer - keys_and_values + head)  # 4 distinct inputs, 2 targets
    attention = 12 * 4 * ((1 + 2 + 3 + 3) + (3 + 3))
    assert Counter(model).flops(examples, "full_param") == 6 * weights + attention
    assert Counter(model).flops(examples, "lora") == 4 * weights + attention


def test_t5_flops_equal_torchs_count():
    config = transformers.T5Config(
        vocab_size=10, d_model=4, d_kv=2, d_ff=8, num_layers=2, num_heads=3, decoder_start_token_id=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    example = {"input_ids": [2, 3, 4, 5, 1], "labels": [1]}  # one target, as torch also counts masked pairs
    with FlopCounterMode(display=False) as counter:
        model(**{name: torch.tensor([ids]) for name, ids in example.items()}).loss.backward()
    assert Counter(model).flops([Tokens((0,), [0], (2, 3, 4, 5, 1))], "full_param") == counter.get_total_flops()
