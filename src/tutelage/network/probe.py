"""Finds out, on a miniature of a model, whether a forest gives what the model's own attention gives."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutelage.network.attention.interface import UnpackableError
from tutelage.network.cached import Placed
from tutelage.network.families import auto_class, quiet
from tutelage.network.forest import Branch
from tutelage.network.packed import PackedNetwork
from tutelage.network.plain import PlainNetwork, rope_depends_on_length

_VOCABULARY, _WINDOW, _MOST_PARAMETERS, _TOLERANCE = 48, 4, 30_000_000, 1e-3
_POSITIONS = 16  # that the trial needs
_SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["d_ff", "n_inner", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 96),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    **dict.fromkeys(["sliding_window", "window_size", "attention_chunk_size"], _WINDOW),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    **dict.fromkeys(["final_logit_softcapping", "attn_logit_softcapping"], 2.0),  # low enough to bite
    "vocab_size": _VOCABULARY,
}
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_verdicts: dict[str, str | None] = {}


def why_unpackable(config: Any, trust_remote_code: bool = False) -> str | None:
    """None if the architecture can be packed; otherwise the reason that it cannot."""
    key = config.to_json_string(use_diff=False)
    if key not in _verdicts:
        try:
            with quiet(), torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                torch.default_generator.manual_seed(0)
                _compare(_miniature(config, trust_remote_code))
            _verdicts[key] = None
        except UnpackableError as reason:
            _verdicts[key] = str(reason)
        except Exception as error:  # whatever an unknown architecture raises, its own path still works
            _verdicts[key] = f"a trial on a miniature raised {type(error).__name__}"
    return _verdicts[key]


def _miniature(config: Any, trust_remote_code: bool) -> Any:
    if rope_depends_on_length(config):
        raise UnpackableError("its rotary positions depend on a sequence's length")
    config = copy.deepcopy(config)
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        _shrink(part)
    settings = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        if auto_class(config).from_config(config, **settings).num_parameters() > _MOST_PARAMETERS:
            raise UnpackableError("no miniature of it could be built to check it")
    model = auto_class(config).from_config(config, **settings)
    for parameter in model.parameters():  # fresh weights are so small that a leak between segments would not show
        if parameter.ndim > 1:
            parameter.normal_(std=0.15)
    return model


def _shrink(config: Any) -> None:
    sizes: dict[str, Any] = dict(_SIZES)
    if groups := getattr(config, "num_key_value_heads", None):
        sizes["num_key_value_heads"] = 4 if groups == config.num_attention_heads else 2
    if 0 < (getattr(config, "max_position_embeddings", None) or 0) < _POSITIONS:
        sizes["max_position_embeddings"] = _POSITIONS
    kinds = list(getattr(config, "layer_types", None) or [])
    depth = max([2, *(kinds.index(kind) + 1 for kind in kinds)])  # deep enough for every kind of layer
    sizes |= {name: min(depth, getattr(config, name, None) or depth) for name in _DEPTHS}
    if kinds:
        sizes["layer_types"] = kinds[:depth]
    for name, size in sizes.items():
        if config.attribute_map.get(name, name) in vars(config) and getattr(config, name):
            setattr(config, name, size)


def _compare(model: Any) -> None:
    random = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return random.integers(3, _VOCABULARY, count)

    trunk = tokens(_WINDOW + 3)
    runs = [np.append(trunk, tokens(6)), np.append(trunk, tokens(4)), np.append(trunk[:2], tokens(9)), tokens(12)]
    sources = [tokens(9)] * 3 + [tokens(6)] if model.config.is_encoder_decoder else [None] * 4
    branches = [
        Branch(run, source, np.arange(len(run) - 3, len(run))) for run, source in zip(runs, sources, strict=True)
    ]

    plain = PlainNetwork(copy.deepcopy(model), torch.float32)
    expected = torch.stack([plain.logprobs([branch]) for branch in branches])
    packed = PackedNetwork(model, torch.float32)
    scored = packed.logprobs(branches).view_as(expected)
    if not all(torch.allclose(found, expected, 0, _TOLERANCE) for found in (scored, _decoded(packed, branches))):
        raise UnpackableError("packed sequences gave other results than separate ones")


def _decoded(network: PackedNetwork, branches: list[Branch]) -> Tensor:
    """The scored tokens' log-probabilities from the prompts, a step that is recorded, and its replay."""
    for layer in network.projections.values():
        layer.prepare(network.device)
        layer.drop_weight(network.device)
    decoder, slots = network.decoder, np.arange(1, 1 + 32 * len(branches)).reshape(len(branches), 2, 16)
    decoder.record_at = 1
    decoder.reserve(slots.size + 1)
    placed = [
        Placed(
            branch,
            own[: branch.scored[0]],
            0,
            other[: 0 if branch.source is None else len(branch.source)],
            branch.source is not None,
        )
        for branch, (own, other) in zip(branches, slots, strict=True)
    ]
    endings, sources = network.targets(branches).view(len(branches), -1), [each.source_slots for each in placed]
    logits = [decoder.prefill(placed)]
    for step in (1, 2):
        paths = [own[: len(each.slots) + step] for each, (own, _) in zip(placed, slots, strict=True)]
        logits.append(decoder.step(endings[:, step - 1].tolist(), paths, sources).clone())
    return torch.stack(logits, 1).log_softmax(2).gather(2, endings[..., None])[..., 0]
