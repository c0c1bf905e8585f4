"""The architectures that GGUF is written for, and their configurations in llama.cpp's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tutelage.export.refusal import no_gguf
from tutelage.network.families import head_size


@dataclass(frozen=True)
class Architecture:
    name: MODEL_ARCH
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # settings that llama.cpp has no key for
    ropes: tuple[str, ...] = ("default", "linear")
    rotates_neighbours: bool = False  # where transformers rotates a head's halves
    norm_offset: int = 0  # that transformers adds to a norm's weight as it runs
    full_every: int = 1  # the layers between have a sliding window
    scales_by_width_at: int = 0  # the depth by which llama.cpp knows the 27B model, whose attention is scaled otherwise


_SILU, _TANH_GELU, _OFF = {"hidden_act": ("silu",)}, ("gelu_new", "gelu_pytorch_tanh"), (False, None)
_GEMMA = {"hidden_activation": _TANH_GELU, "attention_bias": _OFF, "use_bidirectional_attention": _OFF}
_LLAMA = Architecture(MODEL_ARCH.LLAMA, _SILU, ("default", "linear", "llama3"), rotates_neighbours=True)
_ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(MODEL_ARCH.QWEN2, _SILU),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, _SILU | {"attention_bias": _OFF}),
    "gpt2": Architecture(
        MODEL_ARCH.GPT2,
        {
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": _OFF,
            "add_cross_attention": _OFF,
        },
    ),
    "gemma2": Architecture(
        MODEL_ARCH.GEMMA2, _GEMMA | {"tie_word_embeddings": (True,)}, norm_offset=1, full_every=2, scales_by_width_at=46
    ),
    "gemma3_text": Architecture(
        MODEL_ARCH.GEMMA3,
        _GEMMA | {"attn_logit_softcapping": (None,)},
        norm_offset=1,
        full_every=6,
        scales_by_width_at=62,
    ),
}


def architecture_of(config: Any) -> Architecture:
    """Refuses a configuration that llama.cpp would compute differently."""
    if (found := _ARCHITECTURES.get(config.model_type)) is None:
        raise no_gguf(f"it is a {config.model_type} model, and gguf is written for {', '.join(_ARCHITECTURES)}")
    if getattr(config, "auto_map", None) or getattr(config, "quantization_config", None):
        raise no_gguf("it has code of its own, or is stored quantized")
    layers, even_head = config.num_hidden_layers, config.hidden_size // config.num_attention_heads
    kinds = ["sliding_attention" if (layer + 1) % found.full_every else "full_attention" for layer in range(layers)]
    assumed = {**found.assumes, "layer_types": (None, kinds)}
    if found.scales_by_width_at:
        assumed["query_pre_attn_scalar"] = (even_head if layers == found.scales_by_width_at else config.head_dim,)
    if found.name == MODEL_ARCH.QWEN2:
        assumed["head_dim"] = (None, even_head)
    for name, allowed in assumed.items():
        if (value := getattr(config, name, None)) not in allowed:
            raise no_gguf(f"its {name} is {value!s:.60}, which llama.cpp would not follow")
    if found.name == MODEL_ARCH.GEMMA2 and not (config.attn_logit_softcapping and config.final_logit_softcapping):
        raise no_gguf("it has no soft cap, which llama.cpp applies to every gemma2 model")
    if found.name != MODEL_ARCH.GPT2:
        for rope, known in ((_rope(config), found.ropes), (_window_rope(config), ("default",))):
            if rope and (rope["rope_type"] not in known or rope.get("partial_rotary_factor", 1) != 1):
                raise no_gguf(f"its rotary positions are partial or of the type {rope['rope_type']}")
    return found


def context_of(config: Any) -> int:
    """llama.cpp gives Mistral no sliding window, so the two agree only within one."""
    window = config.model_type == "mistral" and config.sliding_window
    return min(config.max_position_embeddings, window or config.max_position_embeddings)


def write_settings(writer: GGUFWriter, config: Any) -> None:
    writer.add_context_length(context_of(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_size(config))
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if window_rope := _window_rope(config):
        writer.add_rope_freq_base_swa(window_rope["rope_theta"])
    if _ARCHITECTURES[config.model_type].full_every > 1:
        writer.add_sliding_window(config.sliding_window)
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)


def rope_divisors(config: Any) -> torch.Tensor | None:
    """What Llama 3 divides each rotary frequency by."""
    if config.model_type == "gpt2" or (rope := _rope(config))["rope_type"] != "llama3":
        return None
    usual = rope["rope_theta"] ** -(torch.arange(0, head_size(config), 2) / head_size(config))
    return usual / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


def _rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _window_rope(config: Any) -> dict[str, Any] | None:
    return config.rope_parameters.get("sliding_attention")
