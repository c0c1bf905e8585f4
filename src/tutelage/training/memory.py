"""How many tokens one pass may hold, found by measuring the network against the free memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tutelage.errors import RunError
from tutelage.network import hardware
from tutelage.network.base import Network
from tutelage.network.families import position_limit
from tutelage.network.forest import Branch
from tutelage.network.parts import cut
from tutelage.training.stage import Stage, Unit

_USABLE = 0.8  # the rest covers fragmentation and a layer's temporaries
_CPU_BYTES, _CPU_TOKENS = 420 << 20, (448, 2048)  # a CPU gains nothing from larger passes
_ACCELERATOR_TOKENS = 32768
_CURE = "Lower max_length, or use algo='lora' or a smaller model."
_TRIAL_LENGTH = 12


def footprint(network: Network, units: Sequence[Unit]) -> int:
    return network.footprint([branch for unit in units for branch in unit])


@dataclass(frozen=True)
class MemoryPlan:
    preferred_tokens: int
    most_tokens: int
    recompute: bool = False

    def micro_batches(self, network: Network, units: Sequence[Unit]) -> list[Sequence[Unit]]:
        ordered = sorted(units, key=lambda unit: network.packing_order(unit[0]))
        return cut(ordered, partial(footprint, network), self.preferred_tokens, self.most_tokens)

    def tightened(self, network: Network, units: Sequence[Unit]) -> "MemoryPlan":
        """After an accelerator has run out of memory on the micro-batch `units`."""
        tokens = footprint(network, units)
        if len(units) > 1:
            return MemoryPlan(tokens * 3 // 4, tokens * 3 // 4, self.recompute)
        if self.recompute:
            raise RunError(f"The {network.device} ran out of memory on an example of {tokens:,} tokens. {_CURE}")
        network.recompute_activations()
        return replace(self, recompute=True)


def plan_memory(network: Network, stage: Stage, quantized: bool) -> MemoryPlan:
    """Recomputes activations only where one unit would not fit otherwise."""
    device, longest_unit = network.device, stage.longest_unit
    trained = [parameter.numel() for parameter in network.trainable().values()]
    rounded = 0 if network.dtype == torch.float32 else 2 * sum(trained)
    rounded += network.dtype.itemsize * network.model.num_parameters() * quantized
    # Gradients and Adam's two moments, one gradient on its way to being summed, and a chunk of logits with its own.
    fixed = 12 * sum(trained) + rounded + 4 * max(trained) + 16 * hardware.SIZES[device.type].logits
    room = hardware.free_memory(device) * _USABLE - fixed

    config = network.model.config.get_text_config()
    layers = getattr(config, "num_hidden_layers", 1)
    per_token = _saved_bytes_per_token(network) + network.extra_bytes_per_token(longest_unit)
    recompute = longest_unit * per_token > room
    if recompute:
        network.recompute_activations()
        per_token = _saved_bytes_per_token(network) + 2 * per_token // layers
        needed = int((fixed + longest_unit * per_token) / _USABLE)
        hardware.check_fits(needed, device, f"Training on an example of {longest_unit:,} tokens", _CURE)
    most = max(longest_unit, int(room // per_token))
    preferred = int(np.clip(_CPU_BYTES // per_token, *_CPU_TOKENS)) if device.type == "cpu" else _ACCELERATOR_TOKENS
    if stage.scores_every_token and device.type == "cpu":
        preferred = min(preferred, max(_CPU_TOKENS[0], network.scored_at_once * 4 // 5))  # a part may be a quarter over
    return MemoryPlan(min(preferred, most), most, recompute)


def _saved_bytes_per_token(network: Network) -> int:
    """What autograd keeps. Weights are kept too, and cancel in the difference between two lengths."""

    def saved_bytes(branch: Branch) -> int:
        storages: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            network.outputs([branch])
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    longest = min(_TRIAL_LENGTH, position_limit(network.model.config) or _TRIAL_LENGTH)
    short, long = map(network.trial_branch, (max(2, longest // 3), max(3, longest)))
    return max(1, (saved_bytes(long) - saved_bytes(short)) // (network.footprint([long]) - network.footprint([short])))
