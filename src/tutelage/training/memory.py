"""How many tokens one pass may hold, found by measuring the network against the free memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tutelage.errors import RunError
from tutelage.network import hardware
from tutelage.network.base import Network
from tutelage.network.families import position_limit
from tutelage.network.forest import Branch
from tutelage.network.parts import cut
from tutelage.ranks.team import Team
from tutelage.training.parallel.base import Parallel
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


def room_on_a_rank(device: torch.device, team: Team) -> int:
    """The least of any, so that all decide alike."""
    return min(team.gathered(hardware.free_memory(device) // (team.on_this_machine if device.type == "cpu" else 1)))


def plan_memory(parallel: Parallel, stage: Stage, trained: Sequence[int], to_come: int, quantized: bool) -> MemoryPlan:
    """Recomputes activations only where one unit would not fit otherwise.

    `trained` has each trained weight's size, and `to_come` is the bytes of gradients and the optimizer's state.
    """
    network = parallel.network
    device, longest_unit = network.device, stage.longest_unit
    rounded = 0 if network.dtype == torch.float32 or parallel.is_sharded else 2 * sum(trained)
    rounded += network.dtype.itemsize * network.model.num_parameters() * quantized
    # Also one gradient on its way to being summed, and a chunk of logits with its own.
    fixed = to_come + rounded + 4 * max(trained) + 16 * hardware.SIZES[device.type].logits
    room = room_on_a_rank(device, parallel.team) * _USABLE - fixed

    config = network.model.config.get_text_config()
    layers = getattr(config, "num_hidden_layers", 1)
    per_token = _saved_bytes_per_token(parallel) + network.extra_bytes_per_token(longest_unit)
    recompute = longest_unit * per_token > room
    if recompute:
        network.recompute_activations()
        per_token = _saved_bytes_per_token(parallel) + 2 * per_token // layers
        needed = int((fixed + longest_unit * per_token) / _USABLE)
        hardware.check_fits(needed, device, f"Training on an example of {longest_unit:,} tokens", _CURE)
    most = max(longest_unit, int(room // per_token))
    preferred = int(np.clip(_CPU_BYTES // per_token, *_CPU_TOKENS)) if device.type == "cpu" else _ACCELERATOR_TOKENS
    if stage.scores_every_token and device.type == "cpu":
        preferred = min(preferred, max(_CPU_TOKENS[0], network.scored_at_once * 4 // 5))  # a part may be a quarter over
    return MemoryPlan(min(preferred, most), most, recompute)


def _saved_bytes_per_token(parallel: Parallel) -> int:
    """What autograd keeps. Weights are kept too, and cancel in the difference between two lengths."""
    network = parallel.network

    def saved_bytes(branch: Branch) -> int:
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor if parallel.is_sharded else tensor.detach()

        def compute() -> Tensor:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                return 0 * network.outputs([branch]).sum()

        if parallel.is_sharded:  # whose engine counts on a backward pass, which adds only zeros
            parallel.run(compute, is_last=False)
        else:
            compute()
        return sum(sizes.values())

    longest = min(_TRIAL_LENGTH, position_limit(network.model.config) or _TRIAL_LENGTH)
    short, long = map(network.trial_branch, (max(2, longest // 3), max(3, longest)))
    return max(1, (saved_bytes(long) - saved_bytes(short)) // (network.footprint([long]) - network.footprint([short])))
