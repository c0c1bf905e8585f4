"""A decoding step, recorded once and then run again without the model's Python, which outweighs a small step's work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tutelage.network.kernels.launch import TAPE

Step = Callable[[], Tensor]  # reads tensors that stay in place
_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty")
_DECIDING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def record(step: Step, device: torch.device, pool: Any = None) -> tuple[Tensor, Step | None]:
    """Run `step`. Returns its result, and a function that does it again unless its course depends on its values."""
    tape: list[Callable[[], Any]] = []
    outer = TAPE.set(tape)
    try:
        with _Recorder() as recorder:
            result = step()
    finally:
        TAPE.reset(outer)
    if recorder.saw_a_decision:
        return result, None
    if device.type == "cuda":
        return result, _graph(step, device, pool)

    def again() -> Tensor:
        for call in tape:
            call()
        return result

    return result, again


def _graph(step: Step, device: torch.device, pool: Any) -> Step | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.device(device), torch.cuda.graph(graph, pool):
            result = step()
    except RuntimeError:  # the model does something that a graph cannot hold, such as a copy from the host
        return None

    def again() -> Tensor:
        graph.replay()
        return result.clone()  # graphs share their memory

    return again


class _Recorder(TorchDispatchMode):
    """Tapes torch's operations, each writing where it wrote the first time. Views of those tensors stay valid."""

    saw_a_decision = False

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, tape = operation(*args, **kwargs), TAPE.get()
        if tape is None or operation.overloadpacket.__name__ in _ALLOCATING:
            return result
        outputs = result if isinstance(result, tuple | list) else (result,)
        indexing = operation is torch.ops.aten.index.Tensor and all(
            each is None or each.dtype != torch.bool for each in args[1]
        )
        if (_DECIDING & set(operation.tags) and not indexing) or not all(isinstance(each, Tensor) for each in outputs):
            self.saw_a_decision = True
        elif operation._schema.is_mutable:
            tape.append(partial(operation, *args, **kwargs))
        elif operation is torch.ops.aten.add.Tensor:  # residuals, the one frequent operation that is not our kernels'
            tape.append(partial(torch.add, *args, **kwargs, out=result))
        elif not (args and isinstance(args[0], Tensor) and _memory(args[0]) == _memory(outputs[0])):
            tape.append(partial(_into, outputs, partial(operation, *args, **kwargs)))
        return result


def _memory(tensor: Tensor) -> int:
    return 0 if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()


def _into(outputs: Any, operation: Callable[[], Any]) -> None:
    result = operation()
    for output, found in zip(outputs, (result,) if isinstance(result, Tensor) else result, strict=True):
        output.copy_(found)
