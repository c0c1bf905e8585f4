"""The matrix products that a job needs: no padding, a shared prefix once, and nothing whose result is not used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_OF_THE_SOURCE = re.compile(r"(^|\.)encoder\.|(EncDecAttention|encoder_attn)\.[kv](_proj)?$")
_KEYS_AND_VALUES = re.compile(r"\.[kv](_proj|_lin)?$|c_attn$")
_HEADS = ("lm_head", "pre_classifier", "classifier")


@dataclass(frozen=True)
class Tokens:
    """The inputs of a decoder or a classifier, the places whose outputs are read, and what an encoder is given."""

    ids: tuple[int, ...]
    read: Sequence[int]
    source: tuple[int, ...] = ()


@dataclass
class Counter:
    model: Any
    layers: dict[str, torch.Size] = field(init=False)

    def __post_init__(self) -> None:
        config, kinds = self.model.config, (torch.nn.Linear, Conv1D)
        self.layers = {name: each.weight.shape for name, each in self.model.named_modules() if isinstance(each, kinds)}
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._width = config.num_attention_heads * head
        self._cached = 2 * head * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
        self._depth = getattr(config, "num_decoder_layers", None) or config.num_hidden_layers
        self._is_causal = not type(self.model).__name__.endswith("Classification")

    def flops(self, batch: Sequence[Tokens], algo: str | None = None, rank: int = 0) -> int:
        """A trained weight is in three products, a frozen one in two, and without `algo` each is in one."""
        inputs, read, sources, pairs = self._sizes(batch)
        total = (12 if algo else 4) * pairs * self._width
        for name, (rows, columns) in self.layers.items():
            is_head, is_last = name in _HEADS, f".{self._depth - 1}." in name and not _KEYS_AND_VALUES.search(name)
            tokens = sources if sources and _OF_THE_SOURCE.search(name) else read if is_head or is_last else inputs
            adapter = 6 * rank * (rows + columns) * (algo in ("lora", "qlora") and not is_head)
            total += tokens * (rows * columns * {None: 2, "full_param": 6}.get(algo, 4) + adapter)
        return total

    def generation(
        self, prompts: Sequence[Tokens], lengths: Sequence[int], machine: dict[str, Any], weight_bytes: float
    ) -> float:
        """Seconds. A step takes as long as its products, or as reading the weights and the cache, whichever is more."""
        seconds = self.flops(prompts) / machine["peak_flops"]
        weights = sum(
            rows * columns for name, (rows, columns) in self.layers.items() if not _OF_THE_SOURCE.search(name)
        )
        inputs, _, sources, _ = self._sizes(prompts)
        slot = self._depth * self._cached * (2 if machine["precision"] == "bf16" else 4)
        for step in range(1, max(lengths)):
            seen = [
                len(each.ids) + len(each.source) + step for each, n in zip(prompts, lengths, strict=True) if n > step
            ]
            flops = 2 * weights * len(seen) + 4 * sum(seen) * self._depth * self._width
            held = (inputs + sources) * len(seen) / len(prompts) + step * len(seen)
            read = weights * weight_bytes + held * slot
            seconds += max(flops / machine["peak_flops"], read / machine["bytes_per_second"])
        return seconds

    def _sizes(self, batch: Sequence[Tokens]) -> tuple[int, int, int, int]:
        """Distinct inputs, those that are read, the encoder's, and attention's pairs over all layers."""
        nodes: dict[Any, int] = {}
        keys, read = list[int](), set[int]()  # that each input sees
        for each in batch:
            last: Any = each.source if self._is_causal else each.ids
            path = []
            for at, token in enumerate(each.ids):
                if (last := nodes.setdefault((last, token), len(nodes))) == len(keys):
                    keys.append(at + 1 + len(each.source) if self._is_causal else len(each.ids))
                path.append(last)
            read.update(path[at] for at in each.read)
        sources = [len(source) for source in {each.source for each in batch}]
        pairs = (self._depth - 1) * sum(keys) + sum(keys[node] for node in read)
        return len(keys), len(read), sum(sources), pairs + self._depth * sum(size**2 for size in sources)
