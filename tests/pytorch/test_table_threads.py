"""One module, trained and evaluated by several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import opforge
from tests.concurrency import together
from tests.pytorch.table_support import (
    WIDTH,
    batch,
    close,
    for_each_module,
    module_of,
    on_each_device,
    pooled,
    torch,
    trained,
    weights_of,
)


def meanwhile(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result(timeout=60)


@for_each_module
@on_each_device
def test_first_lookups_race(kind, device):
    module = module_of(kind, device, "std.sgd")
    tables = weights_of(module)

    @torch.no_grad()
    def serve(thread):
        for size in range(1, 12):
            ids, offsets, _ = batch(thread, device, bags=(size + thread,) * 2)
            close(module(ids, offsets), pooled(tables, ids, offsets))

    together(serve)


@for_each_module
@on_each_device
@pytest.mark.parametrize("placement", ["device", "cached"])
def test_no_update_is_lost_while_others_train_and_evaluate(kind, device, placement):
    module, alone = (module_of(kind, device, "std.sgd", placement=placement) for _ in range(2))

    def work(thread, module=module):
        ids, offsets, grad = batch(thread, device)
        for uses in (1, 2, 1, 2):
            with torch.set_grad_enabled(thread > 0):
                total = sum(module(ids, offsets) for _ in range(uses))
            if thread:
                total.backward(grad)

    together(work)
    for thread in range(4):
        work(thread, alone)
    close(trained(module), trained(alone))
    assert trained(module)[1] == 18


def test_a_pass_neither_waits_for_another_thread_s_nor_fails_with_it():
    module, (ids, offsets, grad) = module_of("own", "cpu", "std.sgd"), batch(0)
    steps, first = [], torch.zeros((), requires_grad=True)

    def other():
        module(ids, offsets).backward(grad)
        steps.append(int(module.step))

    def fail(_):  # By now this pass holds both of its gradients.
        meanwhile(other)
        raise ZeroDivisionError

    earliest = first * 1
    earliest.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        (module(ids, offsets) + module(ids, offsets) + earliest).backward(grad)
    assert steps == [1] and module.step == 1


def test_accumulating_ends_when_contexts_overlap():
    module, (ids, offsets, grad) = module_of("own", "cpu", "std.sgd"), batch(0)
    first, second = module.accumulate(), module.accumulate()
    first.__enter__(), meanwhile(second.__enter__), first.__exit__(None, None, None)
    module(ids, offsets).backward(grad)
    assert module.step == 0
    meanwhile(lambda: second.__exit__(None, None, None))
    module(ids, offsets).backward(grad)
    assert module.step == 1


def test_another_thread_s_evaluation_does_not_hide_an_outdated_recomputation():
    module, (ids, offsets, grad) = module_of("own", "cpu", "std.sgd"), batch(0)
    scale = torch.ones(WIDTH, requires_grad=True)
    other = module(ids, offsets)
    y = torch.utils.checkpoint.checkpoint(
        lambda scale: module(ids, offsets) * scale, scale, use_reentrant=True
    )
    meanwhile(torch.no_grad()(lambda: module(ids, offsets)))
    other.backward(grad)
    with pytest.raises(opforge.ArgumentError, match="its recomputation"):
        y.backward(grad)
