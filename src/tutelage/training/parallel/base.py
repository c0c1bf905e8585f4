"""What the loop and the stages ask of an engine. This one is for a single process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tutelage.network.base import Network
from tutelage.network.forest import Branch
from tutelage.network.layers import RmsNorm
from tutelage.options import FinetuneOptions
from tutelage.ranks.team import Team
from tutelage.training.optimizer import Heads, Optimizer

Weights = dict[str, Tensor]


class Root(nn.Module):
    """Engines act around a module's `forward`, and a pass is more than the model's."""

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Parallel:
    title = "one process"
    in_lockstep = False  # every rank must take as many passes
    is_sharded = False  # no rank has the whole weights
    can_drop_gradients = True
    engine: Any = None

    def __init__(self, network: Network, team: Team, options: FinetuneOptions) -> None:
        self.network, self.team, self.options = network, team, options

    def start(self, heads: Heads, optimizer: str, in_8_bits: bool) -> Optimizer:
        return Optimizer(self.network, heads, optimizer, self.options, in_8_bits, self.team)

    def run(self, compute: Callable[[], Tensor], *, is_last: bool) -> None:
        """A pass, and with gradients its backward pass. The ranks' gradients are summed by the last."""
        loss = compute()
        if torch.is_grad_enabled():
            loss.backward()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """All enter and leave together. Inside, each can use the network as it likes, without gradients."""
        yield

    def weights(self) -> Weights:
        """The trained ones, whole, on the first rank."""
        return {name: weight.detach() for name, weight in self.network.trainable().items()}

    @torch.no_grad()
    def assign(self, weights: Weights) -> None:
        for name, weight in self.network.trainable().items():
            weight.copy_(weights[name])

    def close(self) -> None:
        pass

    def filled(self, parts: list[Any], filler: Any) -> list[tuple[Any, bool]]:
        """Each part, and whether it counts. A rank with too few passes would leave the others waiting for ever."""
        wanted = max(self.team.gathered(len(parts))) if self.in_lockstep else 1
        return [(part, True) for part in parts] + [(filler, False)] * (wanted - len(parts))

    def in_parts(self, branches: Sequence[Branch], compute: Callable[[Sequence[Any]], Iterable[Any]]) -> list[Any]:
        """As the network's, without gradients and shared among the ranks. The results must be on the CPU."""
        network, team = self.network, self.team
        places = sorted(range(len(branches)), key=lambda at: network.packing_order(branches[at]))
        own = sorted(team.share(places, lambda some: network.footprint([branches[at] for at in some])))
        with torch.no_grad():
            results = self._in_own_parts([branches[at] for at in own], branches[0], compute)
        found = {at: each for pairs in team.gathered(list(zip(own, results, strict=True))) for at, each in pairs}
        return [found[at] for at in range(len(branches))]

    def _in_own_parts(self, own: list[Branch], filler: Branch, compute: Callable[..., Iterable[Any]]) -> list[Any]:
        network, found = self.network, dict[int, Any]()
        if not self.is_sharded:
            return network.in_parts(own, compute) if own else []

        def record(part: Sequence[Branch], counts: bool) -> Tensor:
            found.update(list(zip(map(id, part), compute(part), strict=True)) * counts)
            return torch.zeros(())

        parts = network.parts(sorted(own, key=network.packing_order)) if own else []
        for part, counts in self.filled(parts, [filler]):
            self.run(partial(record, part, counts), is_last=False)
        return [found[id(branch)] for branch in own]


def units_of(network: Network) -> list[nn.Module]:
    """The modules that are gathered one at a time. Each runs once in a pass, and nothing else reads its weights."""
    head, model = network.model.get_output_embeddings(), network.model
    layers = [network.projections[name] for name in sorted(network.plain_layers)]
    experts = [each for name, each in model.named_modules() if name.endswith("experts") and _has_own_weights(each)]
    return [layer for layer in layers if layer is not head] + experts


def _has_own_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters(recurse=False))


def shard_products(network: Network) -> None:
    for layer in network.projections.values():
        layer.keeps_multiplier = False
    for module in network.model.modules():
        if isinstance(module, RmsNorm):
            module.copies_weight = True


@contextmanager
def without_hooks(modules: Sequence[nn.Module], network: Network) -> Iterator[None]:
    """The engine's hooks would have every rank take the same passes."""
    names = ("_forward_pre_hooks", "_forward_hooks")
    kept = [(module, name, getattr(module, name)) for module in modules for name in names]
    for module, name, hooks in kept:
        setattr(module, name, type(hooks)())
    try:
        yield
    finally:
        for module, name, hooks in kept:
            setattr(module, name, hooks)
        network.free_sampling_memory()
