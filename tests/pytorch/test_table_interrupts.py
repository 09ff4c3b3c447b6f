"""An interrupted call leaves a module as it was before the call, or as it is after it."""

from functools import cache

from tests.concurrency import check_all_or_nothing
from tests.pytorch.table_support import batch, module_of, torch

FIRST, SECOND = (batch(seed, bags=(2, 2)) for seed in (0, 1))


def step(module, *batches):
    outputs = [module(ids, offsets) for ids, offsets, _ in batches]
    torch.autograd.backward(outputs, [grad for *_, grad in batches])


def accumulate(module):
    with module.accumulate():
        step(module, FIRST)


@cache
def made(kind, placement):
    module = module_of(kind, "cpu", "std.sgd", placement=placement)
    return module, {name: tensor.clone() for name, tensor in module.state_dict().items()}


def saved(module):
    return [tensor.numpy().tobytes() for tensor in module.state_dict().values()]


def check(kind, placement, call, first=lambda module: None):
    module, start = made(kind, placement)

    def prepare():
        module.load_state_dict(start)
        step(module, FIRST), first(module)

    def outcome():
        left = saved(module)
        step(module, FIRST, SECOND)
        return left, saved(module)

    check_all_or_nothing(prepare, lambda: call(module), outcome)


def test_a_step_of_the_drop_in():
    check("drop-in", "cached", lambda module: step(module, SECOND))


def test_a_step_like_the_last():
    check("own", "device", lambda module: step(module, SECOND))


def test_a_step_of_another_size_than_the_last():
    larger = batch(2, bags=(3, 3))
    check("own", "device", lambda module: step(module, larger), lambda module: step(module, SECOND))


def test_a_pass_that_holds_its_updates_until_it_ends():
    check("own", "cached", lambda module: step(module, FIRST, SECOND))


def test_the_update_of_what_was_accumulated():
    check("own", "device", lambda module: step(module, SECOND), accumulate)


def test_a_backward_that_only_accumulates():
    check("own", "device", accumulate)


def test_setting_several_parameters():
    module = module_of("own", "cpu")
    optimizer = module.optimizer()
    check_all_or_nothing(
        lambda: module.set(lr=0.1, eps=0.1),
        lambda: module.set(lr=0.5, eps=0.25),
        lambda: (saved(module), module.hyperparameters, optimizer.param_groups[0]["eps"]),
    )
