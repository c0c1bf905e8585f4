"""Two machines, as network namespaces that reach only each other."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from tiny import colour_rows, saved_weights

from tutelage import Model
from tutelage.store.runs import resumable_step

pytestmark = pytest.mark.skipif(not os.environ.get("TUTELAGE_TEST_NAMESPACES"), reason="needs root and iproute2")


@pytest.fixture
def machines():
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    names = [f"tutelage-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            for words in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield names


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_two_machines_train_one_model_and_resume_after_one_is_lost(machines, tiny_folder, fault):
    Path("rows.json").write_text(json.dumps(colour_rows()))
    Path("abstractions_config.json").write_text('{"multinode_master_addr": "10.77.0.1"}')
    options = {"max_steps": 150, "optimizer": "sgd", "lr": 0.003, "save_steps": 5}
    command = [sys.executable, "-m", "tutelage", "finetune", tiny_folder("llama"), "rows.json", "--name=both"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command += ["--num-nodes=2", "--backend=fsdp", "--template-type=plain", "--precision=fp32"]

    def start():
        own = [os.environ | {"NODE_RANK": str(number), "OMP_NUM_THREADS": "1"} for number in range(2)]
        return [
            psutil.Popen(["ip", "netns", "exec", name, *command], env=variables, stderr=subprocess.PIPE, text=True)
            for name, variables in zip(machines, own, strict=True)
        ]

    first, second = start()
    while not resumable_step(Path("output/training_results/both~unfinished")):
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.05)
    ranks = first.children() + second.children()
    if fault == "killed":
        second.kill()
    else:
        subprocess.run(["ip", "-n", machines[1], "link", "set", "wire", "down"], check=True)
    assert first.wait(60) == 1 and "Rank " in first.stderr.read() and second.wait(60)
    assert len(ranks) == 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(ranks, 5)[1])

    subprocess.run(["ip", "-n", machines[1], "link", "set", "wire", "up"], check=True)
    first, second = start()
    assert "Resuming after step" in first.communicate(timeout=300)[1] and first.wait() == second.wait() == 0
    alone = Model(tiny_folder("llama"), template_type="plain", precision="fp32").finetune("rows.json", **options)
    torch.testing.assert_close(saved_weights(Model("both")), saved_weights(alone), atol=1e-4, rtol=0)
