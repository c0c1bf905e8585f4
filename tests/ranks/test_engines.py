"""Two ranks under each real engine against one process. All are trained by one torchrun, as starting takes longest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import ranks_cases
import torch
from ranks_cases import CASES, train
from tiny import load_elsewhere, losses, save_model, saved_weights

from tutelage import Model
from tutelage.addresses import ON_LOOPBACK

TYPES = {"ddp": "DistributedDataParallel", "fsdp": "FSDPRoot", **dict.fromkeys(["zero2", "zero3"], "DeepSpeedEngine")}
BY_SHAPE = ("lamb", "adafactor", "muon")
MATCHING = [(case, engine) for engine in TYPES for case in ("sft", "pretrain", "dpo", "ppo", "grpo", "adamw")]
MATCHING += [(case, engine) for engine in TYPES for case in ("adam", "adagrad")] + [(name, "ddp") for name in BY_SHAPE]
MATCHING += [("t5", "fsdp"), ("t5", "zero3"), ("experts", "fsdp"), ("experts", "zero3"), ("reward", "ddp")]
MATCHING += [("kto", "fsdp"), ("bf16", "zero3"), ("sft", "zero1"), ("adamw", "offload")]
REFUSED = [(case, engine) for case in BY_SHAPE for engine in ("fsdp", "zero2", "zero3")]
RESUMED = [("adamw", engine) for engine in TYPES] + [("ppo", "zero2")]
_STEADY = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}}


def check_equal(found, expected, tolerance=2e-6):
    assert losses(found) == pytest.approx(losses(expected), abs=5 * tolerance)
    torch.testing.assert_close(saved_weights(found), saved_weights(expected), atol=tolerance, rtol=0)


def check_matching(folder):
    for case, engine in MATCHING:
        assert not (error := folder / f"{case}-{engine}.error").exists(), error.read_text()
        found, expected = Model(folder / "trained" / f"{case}-{engine}"), train(folder, case, case)
        ranks = json.loads(Path(found.model_path, "tutelage.json").read_text())["ranks"]
        assert ranks == {"count": 2, "engine": TYPES.get(engine, "DeepSpeedEngine")}
        assert all(row["grad_norm"] > 0 for row in expected.history), case
        check_equal(found, expected, 5e-3 if case == "bf16" else 2e-6)


def check_refused(folder):
    for case, engine in REFUSED:
        assert f"cannot run {case}, which needs whole matrices" in (folder / f"{case}-{engine}.error").read_text()


def check_resumed(folder):
    """From one process to two ranks, and back."""
    for case, engine in RESUMED:
        assert not (error := folder / f"{case}-{engine}-2.error").exists(), error.read_text()
        found = train(folder, case, None, max_steps=3, resume_from=folder / "trained" / f"{case}-{engine}-2", **_STEADY)
        check_equal(found, train(folder, case, f"{case}-3", max_steps=3, **_STEADY))


def test_two_ranks_match_one_process_under_every_engine_and_resume_its_checkpoints(tmp_path):
    for kind in {case[0] for case in CASES.values()}:
        save_model(kind, tmp_path / kind)
    plan = [(f"{case}-{engine}", case, engine, {}) for case, engine in MATCHING + REFUSED]
    for case, engine in RESUMED:
        first = train(tmp_path, case, f"{case}-1", max_steps=1, **_STEADY).model_path
        plan.append((f"{case}-{engine}-2", case, engine, {"max_steps": 2, "resume_from": first, **_STEADY}))
    Path("plan.json").write_text(json.dumps(plan))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ON_LOOPBACK | {"OMP_NUM_THREADS": "1"}).items():
            patch.setenv(name, value)
        subprocess.run(
            [
                *command,
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
                ranks_cases.__file__,
                tmp_path,
                "plan.json",
            ],
            check=True,
            timeout=900,
        )
    check_matching(tmp_path)
    check_refused(tmp_path)
    check_resumed(tmp_path)
    assert load_elsewhere(Model(tmp_path / "trained" / "sft-fsdp"))[0].config.architectures == ["LlamaForCausalLM"]
