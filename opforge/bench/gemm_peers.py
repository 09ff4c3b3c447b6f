"""The FP8 GEMMs of PyTorch and FBGEMM, on our arrays."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

Call = Callable[[Any], object]  # Takes one copy of the weights.


def peers(mode: str, a: Any, sa: Any, sw: Any) -> dict[str, Call]:
    """Those that are installed and have this mode. Each gets its scales in its own layout."""
    if find_spec("torch") is None:
        return {}
    import torch

    if not torch.cuda.is_available():
        return {}

    x, xs, ws = _fp8(a), torch.from_dlpack(sa), torch.from_dlpack(sw)
    fast = mode in ("row-fast", "tensor")
    if mode == "block":
        ws_by_k = ws.t().contiguous()
        scales = (xs.t(), ws.t())
    else:
        scales = (xs, ws) if mode == "tensor" else (xs[:, None], ws[None])
    found: dict[str, Call] = {
        "torch": lambda w: torch._scaled_mm(
            x, w.t(), *scales, out_dtype=torch.bfloat16, use_fast_accum=fast
        )
    }
    if (ops := _fbgemm()) and mode == "block":
        found["fbgemm"] = lambda w: ops.f8f8bf16_groupwise(x, w, xs, ws_by_k)
    elif ops and mode != "tensor":
        found["fbgemm"] = lambda w: ops.f8f8bf16_rowwise(x, w, xs, ws, None, fast)
    return found


def _fp8(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array).view(torch.float8_e4m3fn)


def _fbgemm() -> Any:
    """None unless this build of it has the FP8 GEMMs."""
    if find_spec("fbgemm_gpu") is None:
        return None
    import fbgemm_gpu  # noqa: F401
    import torch

    return torch.ops.fbgemm if hasattr(torch.ops.fbgemm, "f8f8bf16_rowwise") else None


def record(call: Call, weights: list[Any]) -> Callable[[], object]:
    """A graph of one call on each copy. The result replays it on the default stream."""
    import torch

    copies = [_fp8(w) for w in weights]
    call(copies[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in copies:
            call(copy)
    replay: Callable[[], object] = graph.replay
    return replay
