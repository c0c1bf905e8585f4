"""A gated layer's `activation(gate) * up` and its gradient, each in one pass over memory.

SiLU and the tanh form of GELU are both `x * sigmoid(linear * x + cubic * x**3)`.
"""

from typing import Any

from numba import prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import LANES, exp, load, multiply_add, store


@parallel_kernel
def gate_rows(gate: Any, up: Any, linear: float, cubic: float, out: Any, grad: Any, d_up: Any, backward: bool) -> None:
    """Fills `out` with the product or, going `backward`, with the gate's gradient."""
    rows, width = gate.shape
    for row in prange(rows):
        for at in range(row * width, (row + 1) * width, LANES):
            x = load(gate, at)
            sigmoid = 1.0 / (exp(x * multiply_add(x * x, -cubic, -linear)) + 1.0)
            activated = x * sigmoid
            if backward:
                slope = multiply_add(activated * (1.0 - sigmoid), multiply_add(x * x, 3 * cubic, linear), sigmoid)
                store(out, at, load(grad, at) * load(up, at) * slope)
                store(d_up, at, load(grad, at) * activated)
            else:
                store(out, at, activated * load(up, at))
