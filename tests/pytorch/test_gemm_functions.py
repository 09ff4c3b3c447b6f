"""Specs as functions on torch tensors."""

import pytest

from .fp8_support import (
    E4M3,
    E5M2,
    assert_replays,
    assert_rounded,
    assert_same,
    by_row,
    compiled,
    moved,
    normal,
    on_each_device,
    opcheck,
    scales,
    torch,
    whole,
)

# isort: split
import opforge
from opforge.torch import function

# Its names are keywords of Python and of schemas, and K = 40 and the reduction need scratch.
SPEC = """
gemm own(alpha, lambda = 0.5, unread = 1) {
  input self[m, k]: e5m2
  input in[n, k]: e4m3
  input out: f32
  output y[m, n]: e4m3
  output sy[m]: f32
  z[m, n] = alpha * sum(k: self[m, k] * in[n, k]) + lambda * out
  sy[m] = max(n: abs(z[m, n])) / 448
  y[m, n] = z[m, n] / sy[m]
}
"""
OWN = (whole(0, 9, 40, dtype=E5M2), whole(1, 24, 40), torch.tensor([3.0]))
A, W, SA, SW = whole(0, 9, 32), whole(1, 24, 32), scales(2, 9), scales(3, 24)


@pytest.fixture(scope="module")
def own():
    return function(opforge.loads(SPEC).op())


@pytest.fixture(scope="module")
def gemm():
    return function(opforge.load("std.gemm").op(accumulation="fast"))


@on_each_device
def test_a_spec_of_the_users(own, device):
    a, w, shift = moved(OWN, device)
    y, sy = own(a, w, out=shift, alpha=2, unread=7)
    z = 2 * OWN[0].double() @ OWN[1].double().T + 1.5
    assert y.device.type == device
    assert_rounded(sy, z.abs().amax(1) / 448, torch.float32)
    assert_rounded(y, z / sy.cpu().double()[:, None], E4M3)
    opcheck(own.op, (a, w, shift, 2.0, 0.5))

    def scaled(a, alpha):
        return own(a, w, shift, alpha=alpha)

    traced = compiled(scaled, device, dynamic=True)
    for rows, alpha in [(9, 2.0), (5, -3.0)]:
        assert_same(traced(a[:rows], alpha), scaled(a[:rows], alpha))


@on_each_device
def test_a_quantizer_feeds_a_gemm(gemm, device):
    quantize = function(opforge.load("std.quantize_row").op(x_format="f32"))
    x, (w, sw) = normal(0, 32, 9).to(device).T, moved((W, SW), device)

    def both(x):
        a, sa = quantize(x, bound=2)
        return gemm(a, w, sa, sw=sw), a, sa

    y, a, sa = both(x)
    assert_rounded(sa, x.cpu().double().abs().amax(1).clamp(max=2) / 448, torch.float32)
    assert_rounded(a, x.cpu().double().clamp(-2, 2) / sa.cpu()[:, None], E4M3)
    want = by_row(a.cpu(), W, sa.cpu(), SW)
    assert (y.cpu() - want).norm() < 0.005 * want.norm()
    assert_same(compiled(both, device)(x), (y, a, sa))
    assert_same(gemm(a.view(torch.uint8), w, sa, sw), y)


def test_sizes_stay_symbolic_and_may_be_zero(gemm):
    graphs = []
    torch.compiler.reset()
    traced = torch.compile(
        gemm, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for rows in (3, 5, 7):
        a, sa = whole(rows, rows, 32), scales(rows, rows)
        assert_rounded(traced(a, W, sa, SW), by_row(a, W, sa, SW))
    assert len(graphs) == 1
    assert gemm(A[:0], W, SA[:0], SW).shape == (0, 24)
    assert gemm(*moved((A, W, SA, SW), "meta")).shape == (9, 24)


def test_only_equal_ops_share_a_name(own):
    assert function(opforge.loads(SPEC).op()).op is own.op
    assert function(opforge.loads(SPEC.replace("448", "240")).op()).op is not own.op


def test_backward_is_refused_but_forward_compiles(gemm):
    sa = SA.clone().requires_grad_()
    for call in (gemm, compiled(gemm, "cpu")):
        y = call(A, W, sa, SW)
        assert_rounded(y.detach(), by_row(A, W, SA, SW))
        with pytest.raises(opforge.OpforgeError, match="for inference and has no gradient"):
            y.sum().backward()


def test_forward_mode_is_refused(gemm):
    with pytest.raises(opforge.OpforgeError, match="for inference and has no gradient"):
        torch.func.jacfwd(lambda sa: gemm(A, W, sa, SW))(SA)


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((A, W, SA), {}, "needs sw"),
        ((A, W, SA, SW, SW), {}, "takes 4 inputs"),
        ((A, W, SA, SW), {"stream": A}, "no input or parameter stream"),
        ((A, W, SA, SW), {"sa": SA}, "sa both by position and by name"),
        ((A.to(E5M2), W, SA, SW), {}, "a has dtype torch.float8_e5m2"),
        ((A.view(torch.float8_e4m3fnuz), W, SA, SW), {}, "convert_fp8"),
        ((A[0], W, SA, SW), {}, "a has shape"),
        ((A, W[:, :16], SA, SW), {}, r"w has shape \(24, 16\); expected \(any, 32\)"),
        ((A, W, SW, SW), {}, r"sa has shape \(24,\); expected \(9,\)"),
        ((A, W, SA, 1.0), {}, "sw is a float"),
        ((A, W, SA, SW.to("meta")), {}, "sw is on device meta, but a is on cpu"),
        ((A[:1].expand(2**31, 32), W, SA[:1].expand(2**31), SW), {}, "a has a side of"),
    ],
)
def test_bad_arguments_are_named(gemm, inputs, named, message):
    with pytest.raises(opforge.ArgumentError, match=message):
        gemm(*inputs, **named)


def test_other_refusals(own):
    with pytest.raises(opforge.ArgumentError, match="needs alpha"):
        own(*OWN)
    with pytest.raises(opforge.ArgumentError, match="alpha is nan"):
        own(*OWN, alpha=float("nan"))
    with pytest.raises(opforge.ArgumentError, match="op is a Spec"):
        function(opforge.load("std.gemm"))
    with pytest.raises(opforge.DeviceError, match="emulate=False"):
        function(opforge.load("std.gemm", emulate=False).op())(A, W, SA, SW)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_graphs_streams_and_memory_are_torchs(own):
    import cupy

    a, w, shift = moved(OWN, "cuda")
    pool = cupy.get_default_memory_pool().used_bytes()
    held = torch.cuda.memory_allocated()
    want = moved(own(a, w, shift, alpha=2), "cpu")
    assert torch.cuda.memory_allocated() <= held
    assert cupy.get_default_memory_pool().used_bytes() <= pool

    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(a)
        assert_same(moved(own(late, w, shift, alpha=2), "cpu"), want)

    replayed = compiled(lambda a: own(a, w, shift, alpha=2), "cuda", mode="reduce-overhead")
    for _ in range(3):
        assert_same(moved(replayed(a), "cpu"), want)
    assert_replays(lambda a: own(a, w, shift, alpha=2), (a,))


@on_each_device
def test_a_parameter_out_of_range_is_refused(device):
    quantize = function(opforge.load("std.quantize_row").op(x_format="f32"))
    x = normal(0, 4, 32).to(device)
    quantize(x, bound=1.0)
    for call in (lambda: quantize(x, bound=0.0), lambda: quantize.op(x, -1.0)):
        with pytest.raises(opforge.ArgumentError, match="refuses bound="):
            call()
