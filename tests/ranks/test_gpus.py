"""What needs a GPU."""

import json
from pathlib import Path

import pytest
import torch
from tiny import byte_tokenizer, colour_rows, losses, model_of, saved_weights

from tutelage import Model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ROWS, SGD = colour_rows(8), {"max_steps": 3, "optimizer": "sgd", "max_grad_norm": 0, "lr": 0.05}
ENGINES = [{"backend": "ddp"}, {"backend": "fsdp"}, {"zero_stage": 2}, {"zero_stage": 3, "offload": True}]


@pytest.mark.parametrize("algo", ["full_param", "lora"])
@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_on_all_gpus_matches_one_process(tiny, algo, engine):
    setup = {"device": "cuda", "template_type": "chatml"}
    spread = tiny(**setup).finetune(ROWS, "sft", algo, "spread", **SGD, **engine)
    alone = tiny(**setup, num_gpus=1).finetune(ROWS, "sft", algo, "alone", **SGD)
    ranks = json.loads(Path(spread.model_path, "tutelage.json").read_text())["ranks"]
    assert ranks["count"] == torch.cuda.device_count()
    torch.testing.assert_close(saved_weights(spread), saved_weights(alone), atol=1e-4, rtol=0)
    assert spread.inference(ROWS, max_tokens=4, backend="deepspeed") == alone.inference(ROWS, max_tokens=4)


def test_qlora_matches_the_cpus_and_a_dry_run_measures_the_gpu(tiny):
    assert 0 < tiny(device="cuda").finetune(ROWS, algo="qlora", dry_run=True).peak_bytes < 2**30
    found, expected = (tiny(device=each).finetune(ROWS, "sft", "qlora", each, **SGD) for each in ("cuda", "cpu"))
    assert losses(found) == pytest.approx(losses(expected), abs=1e-2)


def test_a_model_that_the_user_has_put_on_a_gpu_trains_there():
    tuned = Model.from_transformers(model_of("llama").cuda(), byte_tokenizer()).finetune(ROWS, **SGD)
    assert "ranks" not in json.loads(Path(tuned.model_path, "tutelage.json").read_text())
