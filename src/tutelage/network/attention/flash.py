"""Spans on CUDA, without padding, through torch's variable-length flash attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tutelage.network.attention.interface import Scoring
from tutelage.network.forest import Span


def suits(value: Tensor, scoring: Scoring) -> bool:
    plain = not (scoring.bias or scoring.softcap or scoring.dropout or torch.is_grad_enabled())
    return plain and _has_kernel(value)


def _has_kernel(value: Tensor) -> bool:
    if not value.is_cuda or value.dtype == torch.float32 or value.shape[-1] % 8 or value.shape[-1] > 256:
        return False
    return torch.cuda.get_device_capability(value.device)[0] >= 8 and torch.backends.cuda.is_flash_attention_available()


@dataclass
class FlashSpans:
    keys: Tensor  # of all spans in a row; any after the last span's are unused
    query_edges: Tensor
    key_edges: Tensor
    longest: tuple[int, int]  # at least the most queries, and keys, in a span
    causal: bool

    @classmethod
    def of(cls, spans: Sequence[Span], causal: bool, device: torch.device) -> "FlashSpans":
        counts = np.array([(0, 0), *((len(span), len(span.keys)) for span in spans)])
        query_edges, key_edges = (torch.tensor(each.cumsum(), dtype=torch.int32, device=device) for each in counts.T)
        keys = torch.from_numpy(np.concatenate([span.keys for span in spans])).to(device)
        return cls(keys, query_edges, key_edges, tuple(counts.max(0).tolist()), causal)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # Flash attention aligns a span's last query with its last key, which is how a span continues its ancestors.
        window = ((scoring.window or 0) - 1, 0) if self.causal else (-1, -1)
        key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        edges, grouped = (self.query_edges, self.key_edges), key.shape[1] != query.shape[1]
        settings = {"scale": scoring.scale, "window_size": window, "enable_gqa": grouped}
        return varlen_attn(query.contiguous(), key, value, *edges, *self.longest, **settings)  # type: ignore[arg-type,return-value]
