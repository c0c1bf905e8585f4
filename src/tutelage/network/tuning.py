"""The ways to train a network: which weights move, and how they are saved and put back."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from tutelage.errors import InputError, did_you_mean
from tutelage.network.adapters import ADAPTER_WEIGHTS, factor_keys, rows_key, whole_key, write_adapter
from tutelage.network.base import Network
from tutelage.network.families import note_if_untied, quiet
from tutelage.network.layers import bypassed
from tutelage.network.loading import Loader
from tutelage.network.plain import PlainNetwork
from tutelage.network.projection import LowRank
from tutelage.options import FinetuneOptions
from tutelage.store.locate import ModelFiles

Weights = dict[str, Tensor]  # the trained ones, by their names in the model


class Tuning(Protocol):
    network: Network

    def set_dropout(self, on: bool) -> None: ...
    def save(self, folder: Path, weights: Weights) -> None: ...
    def stored(self, folder: Path) -> Weights: ...

    def reference(self) -> AbstractContextManager[Network]:
        """The model that the run started from."""


class FullTuning:
    def __init__(self, loader: Loader, vocabulary_size: int, options: FinetuneOptions, is_alone: bool) -> None:
        """An engine for several ranks needs each gradient to come through autograd."""
        self._loader, self._dropout, self._vocabulary_size = loader, options.dropout, vocabulary_size
        self._reference: Network | None = None
        self.network, _ = loader.network(vocabulary_size, master_weights=True, qat=options.quantized_for)
        model = self.network.model
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        note_if_untied(model)
        names = {weight: name for name, weight in model.named_parameters()}
        self._sources = {name: names.get(value, value) for name, value in model.state_dict(keep_vars=True).items()}
        if head is not None and embedding.weight is head.weight and loader.device.type == "cpu" and is_alone:
            # Autograd would hold three more copies of the table in each pass: a gradient from each use, and their sum.
            embedding.sparse = True
            head.adds_gradient_at_once = True
        for module in model.modules():
            for name, value in vars(module).items():
                if name == "p" if isinstance(module, nn.Dropout) else name.endswith("dropout") and _is_rate(value):
                    setattr(module, name, options.dropout)
                elif name == "layerdrop":
                    module.layerdrop = 0.0

    def set_dropout(self, on: bool) -> None:
        if self._dropout:
            self.network.model.train(on)

    def save(self, folder: Path, weights: Weights) -> None:
        state = {name: weights[own] if isinstance(own, str) else own for name, own in self._sources.items()}
        with quiet(), redirect_stdout(io.StringIO()):  # transformers imports an installed DeepSpeed here, which prints
            self.network.model.save_pretrained(folder, state_dict=state)

    def stored(self, folder: Path) -> Weights:
        return self._loader.weights(ModelFiles(str(folder), folder), torch.float32).state_dict()

    @contextmanager
    def reference(self) -> Iterator[Network]:
        padded = isinstance(self.network, PlainNetwork)
        self._reference = self._reference or self._loader.sampling_network(self._vocabulary_size, padded)
        with self._reference.sampling():
            yield self._reference


class LoraTuning:
    """A new adapter over frozen weights. An adapter that those already hold is saved side by side with it."""

    def __init__(self, loader: Loader, vocabulary_size: int, options: FinetuneOptions, token_ids: list[int]) -> None:
        if options.algo == "qlora":
            self.network, parent = loader.four_bit_network(vocabulary_size)
        else:
            self.network, parent = loader.network(vocabulary_size, qat=options.quantized_for)
        self._base, self._rank, self._scale = (
            loader.files.base,
            options.lora_rank,
            options.lora_alpha / options.lora_rank,
        )
        if parent is not None and not parent.plain:
            raise InputError(
                f"{loader.files.location} is more than a plain LoRA adapter, so another cannot be joined to it. "
                "Train it with algo='full_param'."
            )
        self._inherited = parent.factors if parent else {}
        self._token_ids = sorted({*token_ids, *(parent.token_ids if parent else ())})

        model, projections = self.network.model, self.network.projections
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._task_type, self._whole_modules = loader.task_type, loader.head_modules(model)
        whole = (model.get_submodule(module).named_parameters(module) for module in self._whole_modules)
        self._whole = [name for own in whole for name, _ in own]
        for weight in map(model.get_parameter, self._whole):
            weight.data = weight.data.float()
            weight.requires_grad_()
        self._updates: dict[str, LowRank] = {}
        layers = [name for name, layer in projections.items() if layer is not head and not bypassed(model, name)]
        layers = [name for name in layers if f"{name}.weight" not in self._whole]
        for name in _targets(layers, options.lora_targets):
            layer = projections[name]
            update = LowRank(layer.in_features, layer.out_features, self._rank, self._scale, options.dropout)
            layer.low_rank = self._updates[name] = update.to(layer.weight.device)

        self._rows: dict[str, _TokenRows] = {}
        if self._token_ids:
            names = {module: name for name, module in model.named_modules()}
            tied = head is not None and embedding.weight is head.weight
            rows = self._rows[names[embedding]] = _TokenRows(embedding.weight, self._token_ids)
            parametrize.register_parametrization(embedding, "weight", rows)
            if head is not None:
                if not tied:
                    rows = self._rows[names[head]] = _TokenRows(head.weight, self._token_ids)
                parametrize.register_parametrization(head, "weight", rows)
        named = {weight: name for name, weight in model.named_parameters()}
        self._row_names = {table: named[rows.values] for table, rows in self._rows.items()}

    def set_dropout(self, on: bool) -> None:
        for update in self._updates.values():
            update.train(on)

    def save(self, folder: Path, weights: Weights) -> None:
        inherited_rank = max((len(down) for down, _ in self._inherited.values()), default=0)
        factors = {name: self._joined(name, inherited_rank, weights) for name in {**self._inherited, **self._updates}}
        write_adapter(
            folder,
            self._base,
            factors,
            {name: weights[own] for name, own in self._row_names.items()},
            token_ids=self._token_ids,
            scale=self._scale,
            transposed=any(self.network.projections[name].transposed for name in factors),
            task_type=self._task_type,
            whole={name: weights[name] for name in self._whole},
            whole_modules=self._whole_modules,
        )

    def stored(self, folder: Path) -> Weights:
        saved, found = load_file(folder / ADAPTER_WEIGHTS), Weights()
        for name in self._updates:
            down, up = (saved[key] for key in factor_keys(name))
            found |= dict(zip(_factor_names(name), (down[-self._rank :], up[:, -self._rank :]), strict=True))
        found |= {own: saved[rows_key(name)] for name, own in self._row_names.items()}
        return found | {name: saved[whole_key(name)] for name in self._whole}

    @contextmanager
    def reference(self) -> Iterator[Network]:
        """The same network with this run's adapter off. An earlier adapter is in its frozen weights."""

        def switch(on: bool) -> None:
            for name, update in self._updates.items():
                self.network.projections[name].low_rank = update if on else None
            for rows in self._rows.values():
                rows.on = on
            self.network.weights_changed()

        switch(False)
        try:
            yield self.network
        finally:
            switch(True)

    @torch.no_grad()
    def _joined(self, name: str, inherited_rank: int, weights: Weights) -> tuple[Tensor, Tensor]:
        """Two updates side by side are their sum. The inherited one comes first, and zeros fill what is absent."""
        layer = self.network.projections[name]
        down, up = self._inherited.get(name, (torch.empty(0, layer.in_features), torch.empty(layer.out_features, 0)))
        room = inherited_rank + self._rank - len(down)
        down, up = functional.pad(down, (0, 0, 0, room)), functional.pad(up / self._scale, (0, room))
        if name in self._updates:
            down[inherited_rank:], up[:, inherited_rank:] = (weights[own] for own in _factor_names(name))
        return down, up


class _TokenRows(nn.Module):
    """Makes a few rows of a frozen table trainable."""

    ids: Tensor
    on = True

    def __init__(self, table: Tensor, token_ids: list[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(token_ids, device=table.device), persistent=False)
        self.values = nn.Parameter(table.detach()[self.ids])

    def forward(self, table: Tensor) -> Tensor:
        return table.index_copy(0, self.ids.to(table.device), self.values) if self.on else table


def _factor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.low_rank.down", f"{layer}.low_rank.up"


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _targets(layers: Collection[str], wanted: Sequence[str] | str) -> list[str]:
    entries = [wanted] if isinstance(wanted, str) else wanted
    endings = [ending.strip() for entry in entries for ending in entry.split(",")]
    if endings == ["all-linear"]:
        return list(layers)
    known = sorted({layer.rsplit(".", 1)[-1] for layer in layers})
    for ending in endings or [""]:
        if not any(f".{layer}".endswith(f".{ending}") for layer in layers):
            raise InputError(
                f"lora_targets names {ending!r}, but this model's layers are: {', '.join(known)}."
                + did_you_mean(ending, known)
            )
    return [layer for layer in layers if f".{layer}".endswith(tuple(f".{ending}" for ending in endings))]
