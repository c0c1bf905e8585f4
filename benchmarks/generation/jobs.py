"""What is timed. A job names its work, its target, and the fastest settings that were found for each peer."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.generation import workloads
from benchmarks.generation.peers import CTRANSLATE2, LLAMA, TRANSFORMERS, VLLM
from benchmarks.workers.protocol import Settings


@dataclass(frozen=True)
class Job:
    name: str
    workload: workloads.Workload
    target: float  # the ratio to reach
    peers: tuple[Settings, ...]
    rivals: tuple[str, ...]  # those that may be the fastest, the likeliest first; the others run only if asked for
    precision: str | None = None  # a quantization of ours
    quantized_peers: tuple[Settings, ...] = ()
    whole_process: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # of ours, where the job is about one


_VLLM = {"peer": VLLM, "dtype": "float32"}
_LLAMA = {"peer": LLAMA, "dtype": "f16"}
_CTRANSLATE2 = {"peer": CTRANSLATE2, "dtype": "float32"}
_TRANSFORMERS = {"peer": TRANSFORMERS, "dtype": "float32"}
_ALL = (_VLLM, _LLAMA, _CTRANSLATE2, _TRANSFORMERS)
_SUMMARIES = Job("summaries", workloads.SUMMARIES, 1.1, _ALL, (VLLM, LLAMA))
_INT8_PEERS = (_LLAMA | {"dtype": "q8_0"}, _CTRANSLATE2 | {"dtype": "int8"})


def _backend(peer: Settings, **options: Any) -> Job:
    return Job(f"gpt2-{options['backend']}", workloads.ON_GPT2, 1, (peer,), (TRANSFORMERS,), options=options)


JOBS = {
    job.name: job
    for job in (
        _SUMMARIES,
        replace(_SUMMARIES, name="summaries-int8", target=1.5, precision="int8", quantized_peers=_INT8_PEERS),
        replace(_SUMMARIES, name="summaries-process", target=1.3, rivals=(LLAMA, VLLM), whole_process=True),
        Job(
            "fewshot",
            workloads.FEWSHOT,
            2.5,
            (_VLLM, _LLAMA | {"copy_prefix": True}, _CTRANSLATE2, _TRANSFORMERS),
            (LLAMA, VLLM),
        ),
        Job("t5", workloads.T5, 3, (_CTRANSLATE2 | {"batch": 8}, _TRANSFORMERS), (CTRANSLATE2, TRANSFORMERS)),
        Job("single", workloads.SINGLE, 0.8, _ALL, (LLAMA, VLLM)),
        Job("ragged", workloads.RAGGED, 1, _ALL, (VLLM, LLAMA)),
        Job("gpt2", workloads.ON_GPT2, 1, _ALL, (VLLM, CTRANSLATE2)),  # llama.cpp's converter refuses its file
        _backend(_TRANSFORMERS, backend="transformers"),
        _backend(_TRANSFORMERS | {"batch": 1}, backend="serial"),
        _backend(_TRANSFORMERS, backend="deepspeed", num_processes=2),
        Job("qwen3", workloads.ON_QWEN3, 1, _ALL, (LLAMA, VLLM, CTRANSLATE2)),
        Job("bart", workloads.ON_BART, 1, (_CTRANSLATE2, _TRANSFORMERS), (CTRANSLATE2, TRANSFORMERS)),
        Job("short", workloads.SHORT, 1, _ALL, (CTRANSLATE2, VLLM)),
        Job("long", workloads.LONG, 1, _ALL, (VLLM, LLAMA)),
    )
}
