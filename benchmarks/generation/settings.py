"""The settings that bear on a peer's speed and not on its result."""

from benchmarks.generation.peers import CTRANSLATE2, LLAMA, TRANSFORMERS, VLLM
from benchmarks.workers.protocol import Generation, Settings


def for_precision(settings: Settings, precision: str) -> Settings:
    """The jobs' settings are the best without bf16 instructions. With them, the peers that use torch gain from bf16."""
    uses_torch = settings["peer"] in (VLLM, TRANSFORMERS)
    return settings | {"dtype": "bfloat16"} if uses_torch and precision == "bf16" else settings


def choices(peer: str, work: Generation) -> list[list[Settings]]:
    """Groups of alternative changes, for the search."""
    answers = len(work.prompts) * work.n
    sizes = [size for size in (4, 8, 16, 32, 64) if size <= answers]
    if peer == VLLM:
        return [
            _each("dtype", "float32", "bfloat16", "float16"),
            _each("enforce_eager", True, False),
            _each("VLLM_ENABLE_V1_MULTIPROCESSING", 0, 1),
            _each("block_size", 32, 128),
            _each("max_num_batched_tokens", 512, 2048, 8192),
        ]
    if peer == LLAMA:
        return [
            _each("dtype", "f32", "f16", "bf16"),
            _each("flash-attn", "on", "off"),
            _each("slots", *sizes),
            _each("copy_prefix", True, False) if answers > 1 else [],
            _each("kv-unified", True, False),
            _each("ubatch-size", 128, 512, 2048),
            _each("spec-type", "ngram-simple"),
        ]
    if peer == CTRANSLATE2:
        return [
            _each("batch", *sizes),
            _each("replicas", 1, 2),
            [{"CT2_USE_MKL": 0}, *({"CT2_USE_MKL": 1, "CT2_PACKED_GEMM": packed} for packed in (0, 1))],
            _each("static_prompt", True, False),
        ]
    return [_each("dtype", "float32", "bfloat16"), _each("batch", *sizes)]


def _each(name: str, *values: object) -> list[Settings]:
    return [{name: value} for value in values]
