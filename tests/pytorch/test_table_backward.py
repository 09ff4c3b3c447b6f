"""Which rows a backward pass sees, and when it updates them."""

import pytest

from tests.needs import need

torch = need("torch")

from torch.utils.checkpoint import checkpoint

import opforge
from tests.pytorch.table_support import (
    WIDTH,
    Calls,
    batch,
    close,
    for_each_module,
    module_of,
    on_each_device,
    pooled,
    same,
    train,
    trained,
    weights_of,
)

pytestmark = [on_each_device, for_each_module]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def leaves(module):
    return [weights.clone().requires_grad_() for weights in weights_of(module)]


def after_sgd(tables):
    return [table.detach() - 0.1 * table.grad for table in tables]


@pytest.mark.parametrize("how", ["eager", "compiled", "compiled alike", "mixed"])
def test_each_use_in_a_loss_sees_the_rows_that_it_read(device, kind, how):
    module = module_of(kind, device, "std.sgd", weighted=True)
    tables, (ids, offsets, grad) = leaves(module), batch(0, device)
    found = []

    def loss(first, second, a, b):
        return (first(ids, offsets, a).sin() + second(ids, offsets, b) * grad).sum()

    def plain(*lookups):
        return pooled(tables, *lookups)

    ours = compiled(loss) if how.startswith("compiled") else loss
    for run, first, second in (
        (loss, plain, plain),
        (ours, module, compiled(module) if how == "mixed" else module),
    ):
        a = torch.ones(len(ids), device=device, requires_grad=True)
        b = a if how == "compiled alike" else (2 * a).detach().requires_grad_()
        run(first, second, a, b).backward()
        found.append((a.grad, b.grad))
    close(*found)
    close(weights_of(module), after_sgd(tables))


@pytest.mark.parametrize("how", ["plain", "reentrant", "half reentrant", "nested", "compiled"])
def test_recomputation_changes_nothing(device, kind, how):
    def run(module, recomputes):
        def block(gain, ids, offsets):
            return (module(ids, offsets) * gain).sin()

        def once(*given):
            return checkpoint(block, *given, use_reentrant=how not in ("plain", "compiled"))

        def twice(*given):
            return checkpoint(once, *given, use_reentrant=True)

        def loss(gains):
            first = (twice if how == "nested" else once) if recomputes else block
            second = block if how == "half reentrant" else first
            return (first(gains[0], *batches[0]) + second(gains[1], *batches[1])).sum()

        gains = torch.ones(2, WIDTH, device=device, requires_grad=True)
        step = compiled(loss) if recomputes and how == "compiled" else loss
        for _ in range(2):
            step(gains).backward()
        return gains.grad, trained(module)

    batches = [batch(seed, device)[:2] for seed in range(2)]
    close(*(run(module_of(kind, device, "std.sgd"), recomputes) for recomputes in (True, False)))


@pytest.mark.parametrize("needs", ["sample weights", "recomputation", "reentrant", "traced"])
def test_a_gradient_that_needs_outdated_rows_is_refused(device, kind, needs):
    module = module_of(kind, device, "std.sgd", weighted=True)
    ids, offsets, _ = batch(0, device)
    gain, ones = torch.ones((), device=device, requires_grad=True), torch.ones_like(ids).float()

    def block(gain):
        return (module(ids, offsets, ones) * gain).sum()

    def traced(gain):
        with Calls():
            return block(gain)

    def loss():
        if needs == "sample weights":
            return module(ids, offsets, ones * gain).sum()
        run = traced if needs == "traced" else block
        return checkpoint(run, gain, use_reentrant=needs == "reentrant")

    first, second = loss(), loss()
    first.backward()
    before = trained(module)
    with pytest.raises(opforge.ArgumentError, match="updated since this lookup") as kept:
        second.backward()
    same(trained(module), before)
    first, second = loss(), loss()  # As the message advises. The traceback is still alive.
    with module.accumulate():
        first.backward()
    second.backward()
    assert trained(module)[1] == 2 and "accumulate()" in str(kept.value)


@pytest.mark.parametrize("traced", [False, True])
def test_only_a_backward_that_reaches_the_parameters_trains(device, kind, traced):
    module = module_of(kind, device, "std.sgd", weighted=True)
    before, (ids, offsets, _) = trained(module), batch(0, device)
    run = compiled(module) if traced else module
    weights = torch.ones(len(ids), device=device, requires_grad=True)
    (got,) = torch.autograd.grad(run(ids, offsets, weights).sum(), weights)
    run(ids, offsets, weights).sum().backward(inputs=[weights])
    same(trained(module), before)
    (want,) = torch.autograd.grad(pooled(leaves(module), ids, offsets, weights).sum(), weights)
    close((got, weights.grad), (want, want))
    run(ids, offsets, weights).sum().backward(inputs=list(module.parameters()))
    assert trained(module)[1] == 1
    norm = torch.nn.utils.clip_grad_norm_([weights, *module.parameters()], 1, float("inf"))
    close(norm, want.abs().max())


def test_a_pass_that_fails_leaves_its_held_updates_out(device, kind):
    module, plain = module_of(kind, device), module_of(kind, device)
    ids, offsets, _ = batch(1, device)
    early = torch.ones((), device=device, requires_grad=True).clone()
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (module(ids, offsets).sum() + module(ids, offsets).sum() + early).backward()
    for each in (module, plain):
        train(each, [0], device)
    same(trained(module), trained(plain))


def test_a_lone_lookup_updates_before_the_pass_ends(device, kind):
    """So its kernels run beside the rest of backward."""
    module, (ids, offsets, _), steps = module_of(kind, device), batch(0, device), []
    module(ids, offsets)  # No backward can come of this one.
    for _ in range(2):
        output = module(ids, offsets)
        output.grad_fn.register_hook(lambda *_: steps.append(trained(module)[1]))
        output.sum().backward()
    assert steps == [1, 2]


@pytest.mark.parametrize("traced", [False, True])
def test_accumulated_batches_make_one_update(device, kind, traced):
    module = module_of(kind, device)
    tables, run = leaves(module), compiled(module) if traced else module
    adam = torch.optim.Adam(tables, lr=0.1)
    for seed, bags in enumerate((5, 3, 5)):
        ids, offsets, grad = batch(seed, device, bags=(bags, bags))
        pooled(tables, ids, offsets).backward(grad)
        with module.accumulate(seed < 2):
            run(ids, offsets).backward(grad)
        for refilled in (ids, grad):
            refilled.zero_()
        assert trained(module)[1] == (seed == 2)
    adam.step()
    close(weights_of(module), [table.detach() for table in tables])


def test_a_pass_that_only_recomputes_leaves_accumulated_gradients_waiting(device, kind):
    module, (ids, offsets, _) = module_of(kind, device), batch(0, device)
    with module.accumulate():
        train(module, [0], device)
    gain = torch.ones((), device=device, requires_grad=True)
    loss = checkpoint(lambda x: (module(ids, offsets) * x).sum(), gain, use_reentrant=False)
    torch.autograd.grad(loss, gain)
    assert trained(module)[1] == 0
    with pytest.raises(opforge.ArgumentError, match="being accumulated"):
        module.freeze(0)


@pytest.mark.parametrize("placement", ["device", "cached"])
def test_a_table_freezes_and_thaws_in_mid_run(device, kind, placement):
    module, plain = module_of(kind, device, placement=placement), module_of(kind, device)
    for each in (module, plain):
        train(each, [0], device)
    (first, _), _ = trained(plain)
    module.freeze(0)
    for each in (module, plain):
        train(each, [1, 2], device)
    same(trained(module), ([first, trained(plain)[0][1]], 3))
    module.thaw(0)
    resumed = module_of(kind, device, placement=placement)
    resumed.load_state_dict(module.state_dict())
    for each in (module, resumed):
        train(each, [3], device)
    same(trained(module), trained(resumed))
    assert not torch.equal(weights_of(module)[0].cpu(), first[0].cpu())
    with pytest.raises(opforge.ArgumentError, match="table is 2"):
        module.freeze(2)


@pytest.mark.parametrize("placement", ["host", "cached"])
def test_a_models_buffers_are_current_and_take_writes(device, kind, placement):
    module, plain = module_of(kind, device, placement=placement), module_of(kind, device)
    name = "weight_0" if kind == "own" else "weights_uvm"
    train(plain, [0], device)
    train(compiled(module), [0], device)
    buffer = dict(torch.nn.Sequential(module).named_buffers())[f"0.{name}"]
    same(buffer.view(-1)[: 23 * 8].clone(), weights_of(plain)[0].view(-1))
    buffer.view(-1)[: 23 * 8] = 7
    weights_of(plain)[0].fill_(7)
    for each in (module, plain):
        train(each, [0], device)
    same(trained(module), trained(plain))


def test_a_write_that_the_cache_undoes_is_reported(device, kind):
    module = module_of(kind, device, placement="cached")
    kept = weights_of(module)[0]
    train(module, [0], device)
    kept.fill_(7)
    with pytest.raises(opforge.ArgumentError, match="kept from before its last lookup"):
        train(module, [0], device)


def test_a_tangent_is_refused(device, kind):
    module, (ids, offsets, _) = module_of(kind, device, "std.sgd", weighted=True), batch(0, device)
    ones, forward_ad = torch.ones_like(ids).float(), torch.autograd.forward_ad
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        module(ids, offsets, forward_ad.make_dual(ones, ones))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused(device, kind):
    module, (ids, offsets, _) = module_of(kind, device), batch(0, device)
    with pytest.raises(opforge.ArgumentError, match=r"torch\.jit"):
        torch.jit.script(torch.nn.Sequential(module))
    with pytest.raises(opforge.ArgumentError, match=r"torch\.jit"):
        torch.jit.trace(module, (ids, offsets))
