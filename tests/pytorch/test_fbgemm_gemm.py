"""FBGEMM's FP8 operators."""

import pytest

from .fp8_support import (
    BF16,
    E4M3,
    E5M2,
    assert_replays,
    assert_rounded,
    assert_same,
    by_row,
    compiled,
    listed,
    moved,
    normal,
    on_each_device,
    opcheck,
    scales,
    torch,
    whole,
)

# isort: split
from torch.autograd import forward_ad

from opforge import ArgumentError, BatchError, OpforgeError
from opforge.compat import fbgemm as ours

M, N, K, SIZES = 12, 256, 384, [4, 0, 8]
A, W, SA, SW = whole(0, M, K), whole(1, N, K), scales(2, M), scales(3, N)
AS, WS, SAS, SWS = whole(4, 3, M, K), whole(5, 3, N, K), scales(6, 3, M), scales(7, 3, N)
COUNTS, DYNAMIC = torch.tensor(SIZES), "rowwise_grouped_dynamic"


def by_block(a, w, sa, sw):
    """The scales have K last, and one row for each row of `a` and each 128 of `w`."""
    sa, sw = sa.repeat_interleave(128, 1), sw.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a.double() * sa) @ (w.double() * sw).T


def cases():
    """For each, the operator's name, its arguments, and the result."""
    rowwise, batched = by_row(A, W, SA, SW), by_row(AS, WS, SAS, SWS)
    bias, biases = normal(0, N), normal(1, 3, N)
    lists = [list(parts) for parts in (A.split(SIZES), WS, SA.split(SIZES), SWS)]
    groups = [by_row(*group) for group in zip(*lists, strict=True)]
    dense = [[parts[0], parts[2]] for parts in lists]
    live = torch.arange(M)[:, None] < COUNTS[:, None, None]
    poisoned = torch.where(live, AS.float(), torch.nan).to(E4M3)
    sa, sw = scales(8, M, 3), scales(9, 3, 2, 3)
    blocked = [by_block(*parts) for parts in zip(lists[0], WS, sa.split(SIZES), sw, strict=True)]
    runs = torch.cat([part.T.flatten() for part in sa.split(SIZES)]).view(M, 3)
    return {
        "rowwise": ((A.view(3, 4, K), W, SA.view(3, 4), SW[None]), rowwise.view(3, 4, N)),
        "rowwise bf16 bias": ((A, W, SA, SW, bias.to(BF16)), rowwise + bias.to(BF16)),
        "rowwise f32 bias": ((A, W, SA, SW, bias, False), rowwise + bias),
        "rowwise_batched": ((AS, WS, SAS, SWS), batched),
        "rowwise_batched bias": ((AS, WS, SAS, SWS, biases), batched + biases[:, None]),
        "rowwise_grouped": (dense, [groups[0], groups[2]]),
        "rowwise_grouped_cat": (dense, torch.cat(groups)),
        "rowwise_grouped_stacked": ((A, WS, SA, SWS, COUNTS), torch.cat(groups)),
        "rowwise_grouped_dynamic": ((poisoned, WS, SAS, SWS, COUNTS), batched * live),
        "blockwise": ((A, W, sa[:1], sw[0]), by_block(A, W, sa[:1], sw[0])),
        "groupwise": ((A, W, sa.T.contiguous(), sw[0].T.contiguous()), by_block(A, W, sa, sw[0])),
        "groupwise_grouped": ((A, WS, runs, sw.mT.contiguous(), COUNTS), torch.cat(blocked)),
    }


CASES = cases()


def operator(case, library=ours):
    return getattr(library, f"f8f8bf16_{case.split()[0]}")


@on_each_device
@pytest.mark.parametrize("case", CASES)
def test_products(case, device):
    op, (arguments, want) = operator(case), CASES[case]
    arguments = tuple(moved(arguments, device))
    for got, wanted in zip(listed(op(*arguments)), listed(want), strict=True):
        assert_rounded(got, wanted)
    if device == "cuda":
        assert_replays(op, arguments)


@on_each_device
def test_opcheck_and_compile(device):
    arguments = {case: tuple(moved(CASES[case][0], device)) for case in CASES if " " not in case}
    a, w, *rest = arguments["rowwise"]
    torch.library.opcheck(ours.f8f8bf16_rowwise, (a.view(torch.uint8), w.view(torch.uint8), *rest))
    for case, given in arguments.items():
        extra = (None, True) if case == "rowwise_batched" else ()
        opcheck(operator(case, torch.ops.opforge), given + extra)

    def everything():
        return [y for case, given in arguments.items() for y in listed(operator(case)(*given))]

    assert_same(compiled(everything, device)(), everything())


@on_each_device
def test_given_outputs(device):
    single, batch = moved(((A, W, SA, SW), (AS, WS, SAS, SWS)), device)

    def fill(y, ys):
        ours.f8f8bf16_rowwise_out(*single, y)
        return ours.f8f8bf16_rowwise_batched(*batch, output=ys)

    for call in (fill, compiled(fill, device)):
        y, ys = (torch.zeros(shape, dtype=BF16, device=device) for shape in [(3, 4, N), (3, M, N)])
        assert call(y, ys) is ys
        assert_rounded(y.view(M, N), by_row(A, W, SA, SW))
        assert_rounded(ys, by_row(AS, WS, SAS, SWS))
    opcheck(ours.f8f8bf16_rowwise_out, (*single, y))
    opcheck(torch.ops.opforge.f8f8bf16_rowwise_batched_out, (*batch, None, True, ys))


def with_sizes(case, sizes, device):
    return operator(case)(*moved((*CASES[case][0][:-1], torch.tensor(sizes)), device))


@on_each_device
def test_rows_of_no_group_are_zeros(device):
    for case in ("rowwise_grouped_stacked", "groupwise_grouped"):
        want = CASES[case][1] * (torch.arange(M) < 4)[:, None]
        with_sizes(case, SIZES, device)  # Its memory is used again.
        assert_rounded(with_sizes(case, [4, 0, 0], device), want)
    arguments, want = moved(CASES[DYNAMIC][0], device), CASES[DYNAMIC][1]
    assert_rounded(ours.f8f8bf16_rowwise_grouped_dynamic(*arguments, False), want)


@on_each_device
@pytest.mark.parametrize("case", ["rowwise_grouped_stacked", "groupwise_grouped", DYNAMIC])
@pytest.mark.parametrize("size", [-1, M + 1])
def test_bad_sizes_are_refused_or_reported(case, size, device):
    error, message = ArgumentError, rf"(M_sizes|zero_start_index_M)\[1\] is {size}; expected 0 to"
    if device == "cuda":
        error, message = BatchError, rf"sizes\[1\] = {size}"
        with_sizes(case, [4, size, 0], device)
        torch.cuda.synchronize()
    with pytest.raises(error, match=message):
        with_sizes(case, [4, size, 0], device)
    assert_rounded(with_sizes(case, SIZES, device), CASES[case][1])


def test_the_kernel_that_zeroes_padded_groups_reports_bad_sizes(monkeypatch):
    monkeypatch.setattr("opforge.compat.fbgemm.gemm.refuse_bad_sizes", lambda *_, **__: None)
    assert not with_sizes(DYNAMIC, [4, -3, M + 1], "cpu")[1].any()
    with pytest.raises(BatchError, match=rf"sizes\[1\] = -3, where 0 to {M} rows"):
        with_sizes(DYNAMIC, SIZES, "cpu")


def test_forward_mode_is_refused():
    y = torch.zeros(M, N, dtype=BF16)
    with forward_ad.dual_level(), torch.no_grad():
        sa = forward_ad.make_dual(SA, SA)
        for call in (
            lambda: ours.f8f8bf16_rowwise(A, W, sa, SW),
            lambda: ours.f8f8bf16_rowwise_grouped([A], [W], [sa], [SW]),
            lambda: ours.f8f8bf16_rowwise_out(A, W, sa, SW, y),
            lambda: ours.quantize_fp8_per_row(sa),
        ):
            with pytest.raises(OpforgeError, match="for inference and has no gradient"):
                call()
    assert not y.any()


def test_no_k_gives_zeros_without_the_bias():
    y = ours.f8f8bf16_rowwise(A[:, :0], W[:, :0], SA, SW, bias=torch.ones(N))
    assert_same(y, torch.zeros(M, N, dtype=BF16))


def rows():
    x = normal(0, 2, 4, 64, dtype=BF16)
    x[0, 1], x[0, 2] = 0, x[0, 2] * 1e-4
    return x


@on_each_device
@pytest.mark.parametrize(("bound", "dtype"), [(None, None), (1.5, E5M2)])
def test_quantizer(device, bound, dtype):
    x, largest = rows(), torch.finfo(dtype or E4M3).max
    arguments = moved((x, None, bound and torch.tensor([bound]), dtype), device)
    q, s = ours.quantize_fp8_per_row(*arguments)
    top = x.double().abs().amax(2).clamp(1 / 512, bound)
    assert_rounded(s, top.flatten() / largest, torch.float32)
    assert_rounded(q, (x / top[..., None]).clamp(-1, 1) * largest, dtype or E4M3)
    opcheck(ours.quantize_fp8_per_row, arguments)
    assert_same(compiled(lambda *a: ours.quantize_fp8_per_row(*a), device)(*arguments), (q, s))
    if device == "cuda":
        assert_replays(ours.quantize_fp8_per_row, arguments)


@on_each_device
def test_an_infinity_is_nan_unless_a_bound_saturates_it(device):
    x, clean = rows().to(device), rows().to(device)
    x[1, 0, 5], clean[1, 0, 5] = -torch.inf, 0
    (q, s), (want_q, want_s) = ours.quantize_fp8_per_row(x), ours.quantize_fp8_per_row(clean)
    assert torch.equal(q.float().isnan(), x.isinf())
    assert_same((q.float().nan_to_num(), s), (want_q.float(), want_s))
    q, s = ours.quantize_fp8_per_row(x, None, torch.tensor([100.0], device=device), E5M2)
    assert (q.float()[1, 0, 5] * s[4]).item() == pytest.approx(-100)


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("bound", [0.0, -1.0])
def test_a_bad_bound_on_the_device_gives_only_nan(bound):
    q, s = ours.quantize_fp8_per_row(rows().cuda(), None, torch.tensor([bound], device="cuda"))
    assert q.float().isnan().all() and s.isnan().all()


def test_what_cannot_be_honoured_is_named():
    x, (_, _, sa, sw), y = rows(), CASES["groupwise"][0], torch.empty(M, N, dtype=BF16)
    quantize, rowwise = ours.quantize_fp8_per_row, ours.f8f8bf16_rowwise
    inside = y.view(E4M3).flatten()[: M * K].view(M, K)
    for call, message in [
        (lambda: quantize(x, stochastic_rounding=True), "stochastic_rounding"),
        (lambda: quantize(x, bs=COUNTS), "bs is not"),
        (lambda: quantize(x, output_dtype=torch.int8), "output_dtype"),
        (lambda: quantize(x, output_dtype=torch.float8_e4m3fnuz), "output_dtype"),
        (lambda: quantize(x, scale_ub=SA), "scale_ub has shape"),
        (lambda: quantize(x, scale_ub=torch.zeros(1)), "expected a bound above 0"),
        (lambda: quantize(x, scale_ub=torch.tensor([torch.nan])), "expected a bound above 0"),
        (lambda: rowwise(A.float(), W, SA, SW), "XQ has dtype"),
        (lambda: rowwise(A, W[:, :16], SA, SW), "WQ has shape"),
        (lambda: rowwise(A, W, SW, SW), "x_scale has shape"),
        (lambda: rowwise(A, W, SA, SW, SW.half()), "bias has dtype"),
        (lambda: ours.f8f8bf16_rowwise_out(A, W, SA, SW, y.float()), "output is torch.float32"),
        (lambda: ours.f8f8bf16_rowwise_out(A, W, SA, SW, y.T.contiguous().T), "output has the"),
        (lambda: ours.f8f8bf16_rowwise_out(inside, W, SA, SW, y), "output shares memory"),
        (lambda: ours.f8f8bf16_blockwise(A, W, sa, sw, block_n=256), "block_n is 256"),
        (lambda: ours.f8f8bf16_groupwise(A, W, sa.T, sw), "x_scale has shape"),
        (lambda: ours.f8f8bf16_rowwise_grouped([A], [W, W], [SA], [SW]), "WQ has 2 tensors"),
        (lambda: ours.f8f8bf16_rowwise_grouped_stacked(A, WS, SA, SWS, COUNTS[:2]), "M_sizes"),
        (lambda: ours.f8f8bf16_rowwise_grouped_dynamic(AS, WS, SAS, SWS, SA), "zero_start_index"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.fixture(scope="module")
def theirs():
    pytest.importorskip("fbgemm_gpu")
    if not hasattr(torch.ops.fbgemm, "f8f8bf16_rowwise"):
        pytest.skip("this FBGEMM has no FP8 operators")
    return torch.ops.fbgemm


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("case", CASES)
def test_fbgemm_gives_the_same_products(case, theirs):
    """It rounds the product before it adds a bf16 bias."""
    arguments = moved(CASES[case][0], "cuda")
    got, want = operator(case)(*arguments), operator(case, theirs)(*arguments)
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-5)
    if hasattr(operator(case), "default"):
        schemas = [str(operator(case, of).default._schema) for of in (ours, theirs)]
        assert schemas[0].removeprefix("opforge") == schemas[1].removeprefix("fbgemm")


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("bound", [None, 1.5])
def test_fbgemm_quantizes_alike(bound, theirs):
    """A quotient at a tie may round either way."""
    arguments = moved((rows(), None, bound and torch.tensor([bound])), "cuda")
    (q, s), (want_q, want_s) = (of.quantize_fp8_per_row(*arguments) for of in (ours, theirs))
    torch.testing.assert_close(s, want_s, rtol=2**-22, atol=0)
    torch.testing.assert_close(q.float(), want_q.float(), rtol=2**-3, atol=2**-9)
    assert q.dtype == want_q.dtype and (q.float() != want_q.float()).float().mean() < 0.02
