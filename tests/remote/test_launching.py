"""Starting, watching and ending a server, with a small program in the place of vLLM and SGLang."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tiny import colour_rows, load_elsewhere

from tutelage import InputError, Model, RunError
from tutelage.remote import launching

PROGRAM = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

worker = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
seen = {"flags": sys.argv[1:], "environment": dict(os.environ), "processes": [os.getpid(), worker.pid], "bodies": []}

def note():
    with open("seen.json", "w") as file:
        json.dump(seen, file)

note()
if "--broken" in sys.argv:
    sys.exit("no such flag: --broken")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, reply={"data": [{"id": "tutelage"}]}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_POST(self):
        seen["bodies"].append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
        note()
        if body["max_tokens"] == 13:
            print("out of memory", flush=True)
            os._exit(1)
        self.do_GET({"choices": [{"text": "ignored", "token_ids": [68, 1], "finish_reason": "stop"}]})

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch, no_waiting):
    monkeypatch.setattr("tutelage.remote.traffic.BACKOFF", lambda _: 0.5)
    for name in launching.TITLES:
        (tmp_path / name).write_text(f"#!{sys.executable} -S{PROGRAM}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def seen():
    return json.loads(Path("seen.json").read_text())


def has_ended():
    processes = [psutil.Process(pid) for pid in seen()["processes"] if psutil.pid_exists(pid)]
    for _ in range(300):
        if all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, 0.1)[1]):
            return True


def flag(name):
    return seen()["flags"][seen()["flags"].index(name) + 1]


def test_vllm_is_kept_to_loopback_and_gets_token_ids_with_every_default_spelled_out(tiny):
    model = tiny()
    assert [each.text for each in model.generate("ab", backend="vllm", n=2, temperature=1.0)[0]] == ["a", "a"]
    variables, body = seen()["environment"], seen()["bodies"][0]
    assert (flag("--host"), flag("--generation-config"), flag("--dtype")) == ("127.0.0.1", "vllm", "float32")
    assert (variables["VLLM_HOST_IP"], variables["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert len(variables["VLLM_API_KEY"]) > 30 and variables["VLLM_API_KEY"] not in str(seen()["flags"])
    assert (body["prompt"], body["max_tokens"], body["top_k"], body["repetition_penalty"]) == ([68, 69], 158, -1, 1)
    model.generate("ab", backend="vllm")
    assert len(seen()["bodies"]) == 3 and not any("n" in each for each in seen()["bodies"])  # the same server
    model.generate("ab", max_tokens=1, backend="native")
    assert has_ended() and not list(Path("output/servers").iterdir())


def test_sglang_never_gets_a_top_k_of_0_or_an_option_that_means_something_else_there(tiny):
    model = tiny()
    model.generate("ab", backend="sglang", temperature=1.0)
    assert seen()["bodies"][0]["top_k"] == -1 and "max_new_tokens" not in seen()["bodies"][0]
    assert "api-key" in Path(flag("--config")).read_text() and "--api-key" not in seen()["flags"]
    for options in ({"repetition_penalty": 1.2}, {"logprobs": True, "min_tokens": 2}, {"temperature": 1.0, "seed": 0}):
        with pytest.raises(InputError, match="SGLang cannot honour"):
            model.generate("ab", backend="sglang", **options)
    model.unload()
    assert has_ended()


def test_an_adapter_is_merged_for_as_long_as_its_server_runs(tiny):
    tuned = tiny().finetune(colour_rows(), max_steps=2, lr=1e-2)
    tuned.generate("a", backend="vllm")
    merged, expected = Path(seen()["flags"][1]), load_elsewhere(tuned)[0].merge_and_unload().state_dict()
    torch.testing.assert_close(load_file(merged / "model.safetensors"), dict(expected))
    tuned.unload()
    assert not merged.exists()


def test_the_log_is_shown_if_it_dies_at_the_start_or_later(tiny):
    with pytest.raises(RunError, match=r"(?s)vLLM has ended.*no such flag: --broken"):
        tiny(server_flags="--broken").generate("a", backend="vllm")
    assert has_ended()
    model = tiny()
    with pytest.raises(RunError, match=r"(?s)vLLM has ended.*out of memory"):
        model.generate("a", backend="vllm", max_tokens=13)
    assert has_ended() and model.generate("a", backend="vllm")[0][0].text == "a"
    model.unload()


def test_it_ends_when_its_owner_is_killed():
    plan = "lambda _: l.Plan('m', None, 'float32', 0, 1, 1, 99, False, None)"
    program = f"import tutelage.remote.launching as l; s = l.StartedServer('vllm', {plan}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline()
        owner.kill()
    assert has_ended()


def test_one_that_is_missing_gives_the_install_command(tiny, monkeypatch):
    monkeypatch.setattr(launching, "installed", lambda _: None)
    with pytest.raises(InputError, match=r"SGLang is not installed. Run `pip install sglang`"):
        tiny().generate("a", backend="sglang")


@pytest.mark.parametrize(
    ("sizes", "split"),
    [
        ((8, 32, 8), ["8", "1"]),
        ((4, 14, 2), ["2", "2"]),
        ((2, 9, 3), ["1", "2"]),
        ((8, 40, 10), ["2", "4"]),
        ((6, 24, 8), ["2", "3"]),
    ],
)
def test_every_gpu_is_used_whatever_the_heads(sizes, split):
    server = launching.StartedServer("vllm", lambda _: launching.Plan("m", None, "bfloat16", *sizes, 99, False, None))
    server.stop()
    assert [flag("--tensor-parallel-size"), flag("--data-parallel-size")] == split


def test_auto_starts_a_server_only_on_a_gpu_for_much_work_that_it_can_do(tiny_folder, monkeypatch, capsys):
    monkeypatch.setattr("tutelage.jobs.servers._ANSWERS_WORTH_A_START", 3)

    def starts(count, on_gpu=True, **options):
        Path("seen.json").unlink(missing_ok=True)
        model = Model(tiny_folder("llama"), device="cpu")
        model._opened().servers._is_on_gpu = on_gpu
        assert len(model.generate(["a"] * count, max_tokens=2, **options)) == count
        return Path("seen.json").exists() and has_ended()

    assert [starts(3), starts(2), starts(3, on_gpu=False), starts(3, num_beams=2)] == [True, False, False, False]
    Path("vllm").unlink()
    monkeypatch.setattr(launching, "installed", lambda name: name == "sglang" and str(Path(name).absolute()))
    assert [starts(3), starts(3, repetition_penalty=1.2)] == [True, False]
    Path("sglang").write_text("#!/bin/sh\nexit 1")
    assert not starts(3) and "Going on with the built-in engine" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype=half", "cannot set --dtype"),
        ("--x '{", "No closing quotation"),
        ("--x", "no effect with the backend auto"),
    ],
)
def test_flags_that_would_be_lost_are_refused(tiny, flags, message):
    with pytest.raises(InputError, match=message):
        tiny(server_flags=flags).generate("a")
