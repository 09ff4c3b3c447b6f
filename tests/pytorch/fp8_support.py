"""Operands whose products are exact in every mode, and checks that every FP8 op must pass."""

from unittest import mock

import pytest

from tests.needs import need

torch = need("torch")

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.nvidia])]
)


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def whole(seed, *shape, dtype=E4M3):
    return torch.randint(-2, 3, shape, generator=_seeded(seed)).float().to(dtype)


def scales(seed, *shape):
    return torch.rand(shape, generator=_seeded(seed)) / 4 + 0.05


def normal(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=_seeded(seed)).to(dtype)


def by_row(a, w, sa, sw):
    return (a.double() * sa.double()[..., None]) @ (w.double() * sw.double()[..., None]).mT


def moved(values, device):
    if isinstance(values, list | tuple):
        return type(values)(moved(value, device) for value in values)
    return values.to(device, copy=True) if isinstance(values, torch.Tensor) else values


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def assert_rounded(got, want, dtype=BF16):
    """`want` is in float64. One rounding to `dtype` is allowed, and a few of f32."""
    assert got.dtype == dtype
    slack = 2.0**-20 * want.abs().max().item() if want.numel() else 0
    torch.testing.assert_close(got.cpu().double(), want, rtol=torch.finfo(dtype).eps, atol=slack)


def assert_same(got, want):
    for ours, theirs in zip(listed(got), listed(want), strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0)


def opcheck(op, arguments):
    """It looks for changed inputs with `allclose`, which lacks FP8, so those are widened."""
    allclose = torch.allclose
    with mock.patch("torch.allclose", lambda a, b, **how: allclose(a.double(), b.double(), **how)):
        torch.library.opcheck(op, arguments)


def compiled(function, device, **options):
    """Inductor's C++ takes too long to compile for a test."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_replays(function, arguments):
    """A graph sees new values of the first argument, also after its scratch could be reused."""
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*arguments)
    before = function(*arguments)
    for first in listed(arguments[0]):
        first.copy_(-first.float())
    torch.cuda.empty_cache()
    litter = [torch.full((1 << size,), 255, dtype=torch.uint8, device="cuda") for size in range(22)]
    graph.replay()
    assert_same(results, function(*arguments))
    assert not torch.equal(listed(results)[0].float(), listed(before)[0].float())
    assert all((tensor == 255).all() for tensor in litter)
