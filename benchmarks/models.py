"""The jobs' models. Those that are made here are kept beside the peers' converted ones."""

import os
import tempfile

from benchmarks.processes import OUR_PYTHON, ROOT, run_worker

MADE = ROOT / ".converted"
GPT2, BART = "openai-community/gpt2", "facebook/bart-base"
QWEN3, LLAMA_3B, TINY, JUDGE = "random-qwen3-0.6b", "random-llama-3b", "random-tiny", "distilbert-with-a-random-head"


def located(model: str) -> str:
    if model not in (QWEN3, LLAMA_3B, TINY, JUDGE):
        return model
    if not (MADE / model).exists():
        MADE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=MADE) as scratch:
            run_worker(OUR_PYTHON, "make_model", {"model": model, "folder": f"{scratch}/model"})
            os.replace(f"{scratch}/model", MADE / model)
    return str((MADE / model).resolve())
