"""Adapters in PEFT's file format: merging one into its base, and writing one."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from tutelage.errors import InputError
from tutelage.store.folders import ADAPTER_CONFIG
from tutelage.store.locate import ModelFiles

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PARTIAL = re.compile(r"\.(lora_|token_adapter|base_layer)")


@dataclass
class Adapter:
    factors: dict[str, tuple[Tensor, Tensor]]  # layer -> (down, up); the update is up @ down
    token_ids: list[int]  # tokens whose rows of the embedding and the head it replaces
    plain: bool  # whether those two are all there is to it


def factor_keys(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def rows_key(table: str) -> str:
    return f"base_model.model.{table}.token_adapter.trainable_tokens_delta"


def whole_key(weight: str) -> str:
    return f"base_model.model.{weight}"


def whole_weights(files: ModelFiles) -> dict[str, Tensor]:
    """Those that an adapter replaces, such as a classifier's head, by their names in the model."""
    from peft import load_peft_weights

    stored = load_peft_weights(files.location, "cpu", revision=files.revision).items()
    return {key.removeprefix(whole_key("")): value for key, value in stored if not _PARTIAL.search(key)}


def merge_adapter(model: Any, files: ModelFiles, apart: bool = False) -> tuple[Any, Adapter]:
    """Adds the update, computed in fp32, to the weights of a freshly loaded `model`; all but its factors if `apart`."""
    from peft import PeftModel, load_peft_weights
    from peft.tuners.lora import LoraLayer

    with warnings.catch_warnings(action="ignore"):
        wrapped = PeftModel.from_pretrained(model, files.location, revision=files.revision, torch_device="cpu")
        config = wrapped.peft_config["default"]
        if config.is_prompt_learning:
            raise InputError(f"{files.location} is a prompt-tuning adapter. Only adapters that change weights load.")
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
        factors = {
            name: (layer.lora_A.default.weight.data, layer.lora_B.default.weight.data * layer.scaling["default"])
            for name, layer in layers.items()
            if "default" in layer.lora_A and not layer.lora_variant
        }
        ids = getattr(config, "trainable_token_indices", None) or []
        token_ids = sorted({token for row in ids.values() for token in row} if isinstance(ids, dict) else ids)
        expected = {key for name in factors for key in factor_keys(name)}
        stored = load_peft_weights(files.location, "cpu", revision=files.revision)
        if expected - stored.keys():
            raise InputError(
                f"{files.location} has no weights for {min(expected - stored.keys())}, so it was made for another "
                f"class of model than {type(model).__name__}. Train it on that class."
            )
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if head is not None and (isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer)):
            head = head.get_base_layer() if isinstance(head, LoraLayer) else head
            head.weight = nn.Parameter(head.weight.detach().clone())  # an update to one is not to the other
            model.config.tie_word_embeddings = False
        if files.is_classifier:  # a new adapter trains and stores the head again
            expected |= {key for key in stored if any(f".{name}." in key for name in config.modules_to_save or ())}
        plain = (
            getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
            and not isinstance(model.get_output_embeddings(), LoraLayer)
            and all(key in expected or key.endswith("trainable_tokens_delta") for key in stored)
        )
        for name in factors if apart else ():
            layers[name].lora_A.pop("default")
        return wrapped.merge_and_unload(), Adapter(factors, token_ids, plain)


def write_adapter(
    folder: Path,
    base: ModelFiles,
    factors: dict[str, tuple[Tensor, Tensor]],
    rows: dict[str, Tensor],
    *,
    token_ids: list[int],
    scale: float,
    transposed: bool,
    task_type: str,
    whole: dict[str, Tensor],
    whole_modules: list[str],
) -> None:
    """All `factors` have one rank, and each update is `scale * up @ down`."""
    tensors = {rows_key(table): values for table, values in rows.items()}
    tensors |= {whole_key(name): weight for name, weight in whole.items()}
    for layer, pair in factors.items():
        tensors.update(zip(factor_keys(layer), pair, strict=True))
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    rank = len(next(iter(factors.values()))[0])
    config = {
        "peft_type": "LORA",
        "task_type": task_type,
        "base_model_name_or_path": base.location,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": int(alpha) if (alpha := float(scale * rank)).is_integer() else alpha,
        "target_modules": sorted(factors),
        "fan_in_fan_out": transposed,
        "trainable_token_indices": dict.fromkeys(rows, token_ids) or None,
        "modules_to_save": whole_modules or None,
        "inference_mode": True,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
