"""FBGEMM's table-batched embeddings, with its defaults, as the peer of an embedding workload."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opforge.bench.timing import Work
from opforge.bench.workloads import EmbeddingCase
from opforge.errors import OpforgeError

_TRAINING = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_COMPARED_ROWS = 2**20  # At a time.
# Of a row's move. Adam's first one is a sign for each element, which rounding can flip.
_APART = 0.25
FORMATS = {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}
OPTIMIZERS = {
    "sgd": "EXACT_SGD",
    "adagrad": "EXACT_ADAGRAD",
    "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD",
    "adam": "ADAM",
    "partial_rowwise_adam": "PARTIAL_ROWWISE_ADAM",
    "lamb": "LAMB",
    "partial_rowwise_lamb": "PARTIAL_ROWWISE_LAMB",
    "lars": "LARS_SGD",
}


def can_run(case: EmbeddingCase) -> bool:
    return (
        find_spec("fbgemm_gpu") is not None
        and case.optimizer in OPTIMIZERS
        and case.weights in ("f32", "f16")
        and case.pooling in ("sum", "mean", "none")
        and all(dim % 4 == 0 and dim <= 2048 for dim in case.dim)
    )


def build(case: EmbeddingCase, cache_lines: int = 0, library: str = _TRAINING) -> Any:
    """With `cache_lines`, the tables are in pinned host memory."""
    tbe = import_module(library)
    place = (
        tbe.EmbeddingLocation["MANAGED_CACHING" if cache_lines else "DEVICE"],
        tbe.ComputeDevice.CUDA,
    )
    cache = {}
    if cache_lines:
        cache = {
            "cache_precision": tbe.SparseType[FORMATS[case.cache or case.weights]],
            "cache_sets": cache_lines // tbe.DEFAULT_ASSOC,
            "uvm_host_mapped": True,
        }
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, *place) for rows, dim in zip(case.rows, case.dim, strict=True)],
        weights_precision=tbe.SparseType[FORMATS[case.weights]],
        output_dtype=tbe.SparseType[FORMATS[case.output]],
        optimizer=tbe.OptimType[OPTIMIZERS[case.optimizer]],
        pooling_mode=tbe.PoolingMode[case.pooling.upper()],
        **cache,
    )


def calls(module: Any, batches: list[tuple[Any, ...]], grads: list[Any]) -> tuple[Work, Work]:
    """Forward and the whole step, on the very arrays that opforge gets."""
    import torch

    shared = [[None if a is None else torch.from_dlpack(a) for a in batch] for batch in batches]
    upstream = [torch.from_dlpack(grad) for grad in grads]
    for _, _, weights in shared:
        if weights is not None:
            weights.requires_grad_()

    def forward(repeat: int) -> Any:
        return module(*shared[repeat % len(shared)])

    def step(repeat: int) -> None:
        forward(repeat).backward(upstream[repeat % len(shared)])
        if (weights := shared[repeat % len(shared)][2]) is not None:
            weights.grad = None  # Or autograd would add to it in the next step.

    return forward, step


def compare_steps(ours: Any, peer: Any, step: Callable[[Any], object]) -> None:
    """Takes a first step on both modules, from our weights. Every row of every table must agree."""
    import torch

    pairs = list(zip(ours.split_embedding_weights(), peer.split_embedding_weights(), strict=True))

    def distances(own: Any, theirs: Any) -> Any:
        parts = zip(own.split(_COMPARED_ROWS), theirs.split(_COMPARED_ROWS), strict=True)
        return torch.cat([(a.float() - b.float()).norm(dim=1) for a, b in parts])

    for own, theirs in pairs:
        theirs.copy_(own)
    step(ours)
    moves = [distances(*pair) for pair in pairs]
    step(peer)
    for number, ((own, theirs), moved) in enumerate(zip(pairs, moves, strict=True)):
        rounding = 2 * torch.finfo(own.dtype).eps * own.norm(dim=1).float()
        if not (close := distances(own, theirs) <= _APART * moved + rounding).all():
            row = int(close.logical_not().nonzero()[0])
            raise OpforgeError(f"row {row} of table {number} is not FBGEMM's after one step")


def release() -> None:
    import torch

    torch.cuda.empty_cache()
