"""A linear layer that multiplies in the network's arithmetic, with its low-rank update in the same step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tutelage.network.matmul import add_matmul, matmul
from tutelage.network.products import Product, prepare_product
from tutelage.network.quantization import as_quantized

# A cheap function, and tensors that are kept anyway, which give a layer's input again so that it need not be kept.
Remake = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


class LowRank(nn.Module):
    """The update `scale * up @ down`, which starts at zero. PEFT calls `down` A and `up` B."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self.scale, self.dropout = scale, dropout
        self.eval()


class Projection(nn.Module):
    """Stands in for `nn.Linear` or GPT-2's transposed `Conv1D`, and holds the same parameters."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.transposed = not isinstance(layer, nn.Linear)
        self.out_features, self.in_features = self.weight.shape[:: -1 if self.transposed else 1]
        self.dtype = dtype
        self.low_rank: LowRank | None = None
        self.adds_gradient_at_once = False  # where autograd would wait for the weight's other uses
        self.simulated_bits: int | None = None
        self._rounded: dict[int | None, Tensor] = {}  # by `simulated_bits`
        self.prepared: Product | None = None  # serves wherever no gradient is wanted
        self.has_weight = True
        self.keeps_multiplier = True  # else it is made again for the backward pass, as it would be most of the memory
        self.expand: Callable[[], Tensor] | None = None  # gives a weight that is held in fewer bits

    def forget_derived_weights(self, *, of_the_update_only: bool = False) -> None:
        kept = of_the_update_only and (self.low_rank is None or self._rounded.keys() <= {None})
        self._rounded, self.prepared = self._rounded if kept else {}, None

    @torch.no_grad()
    def prepare(self, device: torch.device, bits: int | None = None) -> None:
        """Make the copy that sampling multiplies by."""
        self.prepared = prepare_product(self._merged(device), self.bias, self.dtype, bits)

    @torch.no_grad()
    def _merged(self, device: torch.device) -> Tensor:
        """As [outputs, inputs], with the update added in fp32."""
        weight = self.expand() if self.expand else (self.weight.t() if self.transposed else self.weight).to(device)
        if update := self.low_rank:
            with torch.autocast(device.type, enabled=False):
                weight = torch.addmm(weight.float(), update.up, update.down, alpha=update.scale)
        return weight.detach()

    def drop_weight(self, device: torch.device) -> None:
        """Keep only the prepared or the compressed copy. Some models ask a weight for its type and shape."""
        nothing = torch.full((), torch.nan, dtype=self.dtype, device=device)
        self.weight = nn.Parameter(nothing.expand_as(self.weight), requires_grad=False)
        self.has_weight = self.expand is not None

    def forward(self, inputs: Tensor, remake: Remake | None = None) -> Tensor:
        if self.prepared and not (self.has_weight and torch.is_grad_enabled()):
            outputs = self.prepared(inputs.reshape(-1, self.in_features).to(self.dtype))
            return outputs.view(*inputs.shape[:-1], self.out_features)
        weight = self.weight.t() if self.transposed else self.weight
        rounded, rows = self.multiplier(), inputs.reshape(-1, self.in_features).to(self.dtype)
        update = self.low_rank
        if update is None or (update.training and update.dropout):
            outputs = _Product.apply(rows, weight, rounded, self.bias, None, None, self, remake)
            if update is not None:
                narrow = functional.linear(functional.dropout(rows, update.dropout), update.down)
                outputs = outputs + functional.linear(narrow * update.scale, update.up)
        else:
            outputs = _Product.apply(rows, weight, rounded, self.bias, update.down, update.up, self, remake)
        # FSDP's hook on a view would be lost if the model then changed it in place.
        return torch.ops.aten._unsafe_view(outputs, (*inputs.shape[:-1], self.out_features))

    def multiplier(self) -> Tensor:
        """As [outputs, inputs], in the network's arithmetic."""
        if self.expand:
            return self.expand()
        weight, bits = (self.weight.t() if self.transposed else self.weight).detach(), self.simulated_bits
        if not bits and weight.dtype == self.dtype:
            return weight
        if bits in self._rounded:
            return self._rounded[bits]
        values = as_quantized(self._merged(weight.device), bits) if bits else weight
        rounded = torch.empty_like(weight, dtype=self.dtype).copy_(values)
        if self.keeps_multiplier:
            self._rounded[bits] = rounded
        return rounded


class _Product(torch.autograd.Function):
    """Multiplies by `rounded` and gives its gradient to `weight`, the master copy. A quantized one holds the update."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        rounded: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        layer: Projection,
        remake: Remake | None,
    ) -> Tensor:
        outputs = matmul(rows, rounded.t(), None if bias is None else bias.to(rows.dtype))
        narrow, scale = None, layer.low_rank.scale if layer.low_rank else 0.0
        if down is not None and up is not None:
            down, up = down.to(rows.dtype), up.to(rows.dtype)
            narrow = torch.mm(rows, down.t())
            if not layer.simulated_bits:
                outputs.addmm_(narrow, up.t(), alpha=scale)
        ctx.remake, kept = remake or (Tensor.detach, (rows,))
        rounded = rounded if layer.keeps_multiplier else None  # type: ignore[assignment]
        ctx.save_for_backward(rounded, down, up, narrow, *(kept if ctx.needs_input_grad[1] or down is not None else ()))
        ctx.scale, ctx.layer, ctx.is_merged = scale, layer, bool(layer.simulated_bits)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rounded, down, up, narrow, *kept = ctx.saved_tensors
        rounded = ctx.layer.multiplier() if rounded is None else rounded
        rows: Any = ctx.remake(*kept) if kept else None
        wants_rows, wants_weight, _, wants_bias = ctx.needs_input_grad[:4]
        d_rows = matmul(grad, rounded) if wants_rows else None
        d_weight = d_down = d_up = None
        if wants_weight and ctx.layer.adds_gradient_at_once:
            _add_product_to_gradient(ctx.layer.weight, grad.t(), rows)
        elif wants_weight:  # in the weight's own memory order, which spares the optimizer a transposing copy
            d_weight = matmul(grad.t(), rows) if rounded.is_contiguous() else matmul(rows.t(), grad).t()
        if down is not None:
            d_narrow = torch.mm(grad, up).mul_(ctx.scale)
            d_down, d_up = torch.mm(rows.t(), d_narrow).t(), torch.mm(grad.t(), narrow).mul_(ctx.scale)
            if d_rows is not None and not ctx.is_merged:
                d_rows.addmm_(d_narrow, down)
        return d_rows, d_weight, None, grad.sum(0) if wants_bias else None, d_down, d_up, None, None


def _add_product_to_gradient(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.grad is None:
        weight.grad = matmul(left, right).to(weight.dtype)
    elif left.dtype == weight.dtype:
        add_matmul(weight.grad, left, right)
    else:
        weight.grad += torch.mm(left, right)
