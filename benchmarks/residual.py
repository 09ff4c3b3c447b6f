"""Times a GEMM with a fused residual beside a peer's GEMM followed by PyTorch's in-place add.

Row scales, fast accumulation and bf16. It needs a GPU and PyTorch, and races FBGEMM too if it is
installed. The weights and the residual are rotated out of L2.
"""

import itertools

import cupy
import torch
from ml_dtypes import bfloat16

import opforge
from opforge.bench import gemm_peers
from opforge.bench.gemm_race import operand, race, require, rotated

SPEC = """
gemm residual {
  input a[m, k], w[n, k]: e4m3
  input sa[m], sw[n]: f32
  input r[m, n]: bf16
  output y[m, n]: bf16
  accumulate fast
  y[m, n] = sum(k: a[m, k] * sa[m] * w[n, k] * sw[n]) + r[m, n]
}
"""
SHAPES = [
    (32, 8192, 1024),
    (128, 8192, 3584),
    (768, 3584, 3584),
    (2048, 4096, 4096),
    (4096, 3584, 3584),
    (8192, 4096, 1024),
    (8192, 3584, 9728),
]


def row(op: opforge.GemmOp, m: int, n: int, k: int) -> str:
    a, w = cupy.asarray(operand(m, k, 0)), cupy.asarray(operand(n, k, 1))
    unit = 0.02 * k**-0.25  # Products come out as large as the residual.
    sa, sw = (cupy.from_dlpack(unit * torch.rand(size, device="cuda")) for size in (m, n))
    weights, r = rotated(w), torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
    y, copies = torch.full_like(r, torch.nan), [r.clone() for _ in weights]
    out, *views = (cupy.from_dlpack(x.view(torch.int16)).view(bfloat16) for x in (y, *copies))
    own, theirs = itertools.cycle(views), itertools.cycle(copies)

    def ours(copy: cupy.ndarray) -> None:
        op(a, copy, sa, sw, next(own), out=out)

    def added(product: gemm_peers.Call) -> gemm_peers.Call:
        return lambda copy: product(copy).add_(next(theirs))

    peers = {name: added(call) for name, call in gemm_peers.peers("row-fast", a, sa, sw).items()}
    ours(w)
    want = peers["torch"](torch.from_dlpack(w).view(torch.float8_e4m3fn)).float()
    require(f"{m}x{n}x{k}", float((y - want).norm() / want.norm()), 0.01)
    ms, times, _ = race(ours, peers, weights)
    peer = min(times, key=times.__getitem__)
    cells = (f"{m}, {n}, {k}", f"{ms * 1e3:.1f}", f"{times[peer] * 1e3:.1f} {peer[0]}")
    return f"| {' | '.join(cells)} | {times[peer] / ms:.2f}x |"


def main() -> None:
    op = opforge.loads(SPEC, emulate=False).op()
    print("| M, N, K | Ours, us | Peer | Gain |\n|---|--:|--:|--:|")
    for shape in SHAPES:
        print(row(op, *shape), flush=True)


if __name__ == "__main__":
    main()
