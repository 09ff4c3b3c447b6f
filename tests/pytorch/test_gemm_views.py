"""Views and `out=` in specs' functions."""

import pytest

from .fp8_support import (
    BF16,
    assert_same,
    compiled,
    moved,
    normal,
    on_each_device,
    opcheck,
    torch,
    whole,
)

# isort: split
import opforge
from opforge.torch import function, tensor_call
from tests.gemm.support import RESIDUAL
from tests.gemm.test_subscripts import COMBINE
from tests.quantizer.test_blocks_within import NORM_THEN_BLOCKS

A, PACKED, R = whole(0, 5, 64), whole(1, 272, 64), whole(2, 5, 544, dtype=BF16)


@pytest.fixture(scope="module")
def residual():
    return function(opforge.loads(RESIDUAL).op())


def expected():
    return (A[:, 32:].float() @ PACKED[:, :32].float().T + R[:, 272:].float()).to(BF16)


@on_each_device
def test_views_are_not_copied(residual, device, monkeypatch):
    a, packed, r = moved((A, PACKED, R), device)
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda _: pytest.fail("a view was copied"))
    for _ in range(2):
        assert residual(a[:, 32:], packed[:, :32], r[:, 272:], out=(y := r[:, :272])) is y
    monkeypatch.undo()
    assert_same(r.cpu(), torch.cat([expected(), R[:, 272:]], 1))
    assert_same(residual(a[:, 32:], packed[:, :32], r[:, 272:]).cpu(), expected())


def test_without_kernels_for_views_they_are_copied(monkeypatch):
    monkeypatch.setattr("opforge.api.tensor_op.is_bundled", lambda _: True)
    monkeypatch.setattr("opforge.api.tensor_op.usable", lambda *_: [])
    call = tensor_call.TensorCall(opforge.loads(RESIDUAL).op())
    assert_same(call(A[:, 32:], PACKED[:, :32], R[:, 272:]), expected())
    assert call._placed(A.device, False).runs(()) is call._latest


@on_each_device
def test_a_residual_in_place_also_when_compiled(device):
    norm = function(opforge.loads(NORM_THEN_BLOCKS).op())
    x, r, gain = moved(
        [normal(at, *shape, dtype=BF16) for at, shape in enumerate([(5, 264), (5, 264), [264]])],
        device,
    )
    want = norm(x, r, gain)

    def step(x, r, gain):
        return norm(x, r, gain, out=(r, None, None))

    for run in (step, compiled(step, device)):
        assert_same(run(x, state := r.clone(), gain), want)
        assert_same(state, want[0])
    filling = getattr(torch.ops.opforge, f"{norm.op._opname}_out").default
    opcheck(filling, (x, r, gain, 1e-6, torch.empty_like(r), None, None))


@on_each_device
def test_a_scatter_takes_its_size_from_a_tensor(device):
    combine = function(opforge.loads(COMBINE).op())
    x, token = whole(0, 6, 8, dtype=torch.float32), torch.tensor([2, 0, 2, 3, 0, 2]).int()
    given = moved((x, torch.empty(5), token), device)
    for run in (combine, compiled(combine, device)):
        assert_same(run(*given).cpu(), torch.zeros(5, 8).index_add(0, token, x))


def test_a_wrong_out_changes_nothing(residual):
    a, w, r = A[:, :32].contiguous(), PACKED[:, :32].contiguous(), R.clone()
    for out, words in [
        (r[:, 8:280], "shares memory with an input"),
        (r[:1, :272].expand(5, -1), "has the strides"),
        (r.float()[:, :272], "expected torch.bfloat16"),
        ((r[:, 272:], None), "one for each of y"),
        (r[:, 272:].clone().requires_grad_(), "requires a gradient"),
    ]:
        with pytest.raises(opforge.ArgumentError, match=words):
            residual(a, w, r[:, :272], out=out)
    assert_same(r, R)
