"""What the IR means, in NumPy and float64: the results that kernels are checked against.

Parameters and constants are first rounded to f32, as a kernel receives them. Results are not
rounded to their storage dtypes.
"""

from opforge.dsl.reference.embedding import Batch, forward, row_gradients, update
from opforge.dsl.reference.evaluator import evaluate
from opforge.dsl.reference.tensors import outputs

__all__ = ["Batch", "evaluate", "forward", "outputs", "row_gradients", "update"]
