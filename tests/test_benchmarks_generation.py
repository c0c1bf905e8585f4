"""The generation jobs' logic. Nothing here is timed, and stand-ins take the place of every side."""

import json
from pathlib import Path

import pytest

from benchmarks import __main__ as command
from benchmarks.errors import BenchmarkError
from benchmarks.generation import contest, peers, perplexity
from benchmarks.generation.jobs import JOBS
from benchmarks.generation.results import Agreement, read_run
from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Generation, shared_length


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    talks = [{"dialogue": f"Talk {index}" + "." * index, "summary": ""} for index in range(400)]
    files = {
        "dialogsum/train.jsonl": talks,
        "dialogsum/dev.jsonl": talks,
        "gsm8k/train.jsonl": [{"question": f"Solved {index}?", "answer": "1"} for index in range(1300)],
        "gsm8k/test.jsonl": [{"question": f"Open {index}?"} for index in range(20)],
        "formats/c4_demo.jsonl": [{"text": " ".join(map(str, range(300)))}] * 75,
        "instruct/instruction-data.json": [[{"instruction": f"Do {index}.", "input": ""} for index in range(32)]],
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return folder


class StandInWorkers:
    """vLLM has the fastest unquantized job and llama.cpp the fastest start."""

    def __init__(self):
        self.turns, self.variables, self.our_token, self.int8_perplexity = [], {}, 7, 20.4

    def __call__(self, python, worker, request, variables=None):
        if worker == "machine":
            rates = {"peak_flops": 1e9, "bytes_per_second": 1e9}
            return {"description": "A CPU", "device": "cpu", "precision": "fp32", "threads": 2, **rates}, 1, 1
        if worker == "limit":
            return {"seconds": 1}, 1, 1
        if worker == "perplexity_ours":
            self.turns.append(request["precision"])
            return {"perplexity": 20 if request["precision"] == "fp32" else self.int8_perplexity, "tokens": 9}, 1, 1
        work, settings = Generation(**request["work"]), request["settings"]
        if worker == "generate_prepare":
            return {"model": "folder", "warm_up": [[1]] * len(work.warm_up), "prompts": [[2]] * len(work.prompts)}, 1, 1
        side = worker.removeprefix("generate_")
        assert isinstance(work.prompts[0], {"ours": str, "command": dict}.get(side, list))
        self.turns.append(side)
        self.variables[side] = variables
        seconds, start = {"ours": (4, 3), "command": (8, 0), "vllm": (10, 30), "llama": (15, 1)}.get(side, (50, 1))
        if work.model == "q8_0.gguf" or settings.get("precision") == "int8":
            seconds /= 2
        seconds -= 5 * (work.model == "f32.gguf") + 5 * (settings.get("ubatch-size") == 128)
        answers = [[self.our_token if side == "ours" else 7] * work.max_tokens] * len(work.prompts) * work.n
        reply = {"seconds": seconds, "warm_up_seconds": 2, "lengths": list(map(len, answers)), "greedy": answers}
        return reply, start + 2 + seconds, 1e9


@pytest.fixture
def workers(monkeypatch, data, tmp_path):
    workers = StandInWorkers()
    (tmp_path / "build/bin").mkdir(parents=True)
    (tmp_path / "build/bin/llama-server").touch()
    monkeypatch.setenv("TUTELAGE_TEST_DATA", str(data))
    monkeypatch.setenv("BENCHMARK_VLLM_PYTHON", str(command.OUR_PYTHON))
    monkeypatch.setenv("BENCHMARK_LLAMA_CPP", str(tmp_path))
    monkeypatch.setattr(command, "peer_python", lambda: Path("python"))
    monkeypatch.setattr(peers.Peers, "_converted", lambda self, model, kind, converter: kind)
    for module in (command, contest, peers, perplexity):
        monkeypatch.setattr(module, "run_worker", workers)
    return workers


def measured(capsys, *arguments, status=0):
    assert command.main([*arguments, "--json"]) == status
    return {job["job"]: job for job in json.loads(capsys.readouterr().out)["jobs"]}


@pytest.mark.parametrize(
    ("name", "count"), [("summaries", 64), ("fewshot", 16), ("t5", 32), ("single", 1), ("ragged", 64)]
)
def test_a_warm_up_leaves_nothing_of_the_job_in_a_prefix_cache(data, name, count):
    work = JOBS[name].workload.work(data)
    assert len(set(work.prompts)) == count
    assert work.warm_up
    assert not set(work.warm_up) & set(work.prompts)


def test_fewshot_problems_share_eight_examples_that_the_warm_up_lacks(data):
    work = JOBS["fewshot"].workload.work(data)
    assert work.prompts[0][: shared_length(work.prompts)].count("Answer: 1") == 8
    assert "?" not in work.prompts[0][: shared_length([*work.prompts, *work.warm_up])]


def test_the_summaries_jobs_share_the_peers_runs_and_each_has_its_own_best(workers, capsys):
    names = ["summaries", "summaries-int8", "summaries-process"]
    jobs = measured(capsys, *names, "--rounds", "1", "--peers", "vllm,llama.cpp")
    assert workers.turns == ["ours", "vllm", "llama", "ours", "llama", "int8", "fp32", "command"]
    found = [(job["peer_settings"]["peer"], job["ratio"]) for job in jobs.values()]
    assert found == [("vllm", 2.5), ("vllm", 5), ("llama.cpp", 2)]
    assert jobs["summaries-int8"]["quantized"][0]["runs"][0]["seconds"] == 7.5
    assert workers.variables["vllm"].items() >= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}.items()


def test_each_round_is_a_fresh_process(workers, capsys):
    measured(capsys, "fewshot", "--rounds", "3", "--peers", "vllm,llama.cpp")
    assert workers.turns == ["ours", "vllm", "llama", "ours", "vllm", "ours", "vllm"]


def test_the_search_combines_settings(workers, capsys):
    job = measured(capsys, "ragged", "--search", "--peers", "llama.cpp")["ragged"]
    assert job["peer_seconds"] == 5


def test_other_answers_fail_the_command(workers, capsys):
    workers.our_token = 8
    assert command.main(["single"]) == 1
    assert "0% DIFFER" in capsys.readouterr().out


def test_int8_fails_beyond_three_percent_of_perplexity(workers, capsys):
    workers.int8_perplexity = 20.7
    assert command.main(["summaries-int8", "quantization"]) == 1
    assert "| 9 | 20.00 | 20.70 (+3.5%) |" in capsys.readouterr().out
    assert workers.turns.count("fp32") == len(perplexity.MODELS)


def test_an_absent_peer_is_named_in_the_results(workers, monkeypatch, capsys):
    monkeypatch.delenv("BENCHMARK_VLLM_PYTHON")
    assert command.main(["fewshot"]) == 0
    output = capsys.readouterr().out
    assert "copy_prefix (a peer is absent)" in output
    assert "vLLM was not run" in output


def test_a_job_without_peers_is_refused_before_any_side_runs(workers, monkeypatch, capsys):
    monkeypatch.delenv("BENCHMARK_LLAMA_CPP")
    assert command.main(["quantization", "single", "--peers", "llama.cpp"]) == 2
    assert "--llama-cpp" in capsys.readouterr().err
    assert not workers.turns


def test_a_failed_job_does_not_stop_the_next(workers, monkeypatch, capsys):
    def fail(*_):
        raise BenchmarkError("out of memory")

    monkeypatch.setattr(peers, "run_worker", fail)
    assert list(measured(capsys, "t5", "quantization", status=2)) == ["quantization"]


def test_agreement_stops_at_the_first_difference():
    assert Agreement.of([[1, 2, 3, 4], [5, 6], [7]], [[1, 9, 3, 4], [5, 6], [7, 8]]) == Agreement(1 / 3, 4 / 8)


@pytest.mark.parametrize("lengths", [[4, 4, 4], [4, 4, 4, 3], [4, 4, 4, 5]])
def test_a_side_that_did_other_work_is_refused(lengths):
    with pytest.raises(BenchmarkError, match="not 4 of 4 to 4"):
        read_run(Generation("model", [], ["a", "b"], 4, 4, n=2), {"lengths": lengths}, 1.0, 1)


def test_a_sampled_job_is_warmed_up_on_other_prompts_and_checked_greedily(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    calls = []

    def generate(work):
        calls.append((work.prompts, work.min_tokens, work.temperature))
        return [[len(calls)] * work.max_tokens] * len(work.prompts) * work.n

    time_generation(Generation("model", ["w"], ["a", "b", "c"], 64, 64, n=2, temperature=0.8), generate, {})
    assert calls == [(["w"], 16, 0.8), (["a", "b", "c"], 64, 0.8), (["a", "b"], 16, 0)]
    reply = json.loads(Path("reply.json").read_text())
    assert (reply["lengths"], reply["greedy"]) == ([64] * 6, [[3] * 16] * 2)


def test_a_passage_is_cut_between_words_with_the_space_in_the_scored_part(data):
    given, scored = perplexity.passages(data)[0]
    assert given.endswith("15")
    assert given + scored == " ".join(map(str, range(176)))
