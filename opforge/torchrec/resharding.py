"""TorchRec's `reshard` would move only weights and `momentum1`. This moves all of a table."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.sharding.dynamic_sharding import update_module_sharding_plan
from torchrec.optim.keyed import CombinedOptimizer

from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.torch.tables import storages

_MOVABLE = {"table_wise", "column_wise"}


class _Facts(NamedTuple):
    """What the ranks of a table tell the others."""

    step: int
    numbers: dict[str, float]
    group: dict[str, Any]  # The optimizer's, without its `params`.
    frozen: bool
    stored: dict[str, tuple[torch.dtype, bool]]  # And whether it has a value for each element.
    whole_rows: bool  # Whether the optimizer's result depends on how columns are split.
    obstacle: str | None


def reshard(module: Any, changed: Mapping[str, Any], env: Any, stock: Callable[..., None]) -> None:
    """Every rank learns the same facts, so all refuse together."""
    plan, old = dict(module.module_sharding_plan), _local_shards(module)
    told: list[Any] = [None] * env.world_size
    own = {table: _facts(kernel, index) for (table, _), (kernel, index) in old.items()}
    dist.all_gather_object(told, own, group=env.process_group)
    everyones = [pair for some in told for pair in some.items()]
    facts = dict(sorted(everyones, key=lambda pair: pair[1].step))
    for name, each in everyones:
        if each.obstacle:
            raise ArgumentError(f"cannot reshard table {name}: {each.obstacle}")
    _check(plan, changed, facts)

    _make_anew(module, changed, env, stock)
    new = _local_shards(module)
    for key, (kernel, index) in new.items():
        for state in () if key[0] in changed else facts[key[0]].stored:
            _view((kernel, index), state).copy_(_view(old[key], state))
        kernel.tables._set(facts[key[0]].numbers)
        kernel.tables.set_optimizer_step(facts[key[0]].step)
        kernel.tables._set_frozen(index, facts[key[0]].frozen)
        kernel.fused_optimizer.param_groups[0].update(facts[key[0]].group)
    for name in sorted(changed):
        for state, form in facts[name].stored.items():
            here = [
                {at: _view(shard, state) for (table, at), shard in shards.items() if table == name}
                for shards in (old, new)
            ]
            _move((plan[name], changed[name]), here, form, env, module._device)
    module.train(module.training)


def _make_anew(
    module: Any, changed: Mapping[str, Any], env: Any, stock: Callable[..., None]
) -> None:
    """TorchRec builds the kernels of the new plan, and is shown nothing to move into them."""
    for kernel in module.kernels():
        kernel.flush()
    optimizer, module._optim = module._optim, CombinedOptimizer([])
    module.embedding_bags.clear()
    module._model_parallel_name_to_sharded_tensor = {}
    update_module_sharding_plan(module, changed, module.sharding_type_to_sharding_infos)
    stock({}, env, module._device)
    optimizer._optims, module._optim = module._optim._optims, optimizer  # The user may hold it.
    optimizer.save_param_groups(optimizer.defaults["_save_param_groups"])
    for lookup in module._lookups:  # TorchRec has left copies in their place.
        for name, weight in lookup.named_parameters_by_table():
            module.embedding_bags[name].register_parameter("weight", weight)


def _local_shards(module: Any) -> dict[tuple[str, tuple[int, ...]], tuple[Any, int]]:
    """Each one's kernel and number there, by its table and offsets."""
    return {
        (shard.name, tuple(shard.local_metadata.shard_offsets)): (kernel, index)
        for kernel in module.kernels()
        for index, shard in enumerate(kernel.config.embedding_tables)
    }


def _view(shard: tuple[Any, int], state: str) -> Tensor:
    module, index = shard[0].tables, shard[1]
    place = module._flats[state].places[index]
    return place.of(getattr(module, place.tensor))


def _facts(kernel: Any, index: int) -> _Facts:
    module = kernel.tables
    optimizer, states = module._op.optimizer, storages(module._op)
    nodes = (node for equation in optimizer.equations for node in ir.walk(equation.expr))
    obstacle = None
    if optimizer.aggregates:
        obstacle = (
            f"{optimizer.name} has a global, which covers the tables that share a rank, so moving "
            "them would change their training"
        )
    elif module._loop.accumulated:
        obstacle = "its gradients are being accumulated; reshard after the update"
    elif module._tables.recorded:
        obstacle = "CUDA graphs would go on using its old memory"
    return _Facts(
        int(module.iter),
        dict(module._numbers),
        {k: v for k, v in kernel.fused_optimizer.param_groups[0].items() if k != "params"},
        bool(module._tables.tables[index].frozen and module._tables.places["w"][index]),
        {s.name: (_view((kernel, index), s.name).dtype, s.per_element) for s in states},
        any(not s.per_element for s in states) or any(map(ir.spans_row, nodes)),
        obstacle,
    )


def _check(
    plan: Mapping[str, Any], changed: Mapping[str, Any], facts: Mapping[str, _Facts]
) -> None:
    if unknown := changed.keys() - plan.keys():
        raise ArgumentError(f"cannot reshard table {min(unknown)}: there is no such table")
    if replicated := plan.keys() - facts.keys():
        raise ArgumentError(f"TorchRec cannot reshard beside data_parallel table {min(replicated)}")
    for name, new in changed.items():
        old, problem = plan[name], None
        if new.sharding_type != old.sharding_type or new.sharding_type not in _MOVABLE:
            problem = (
                f"it would go from {old.sharding_type} to {new.sharding_type}, and only table_wise "
                "and column_wise tables move, each as it is sharded"
            )
        elif facts[name].whole_rows and _columns(old) != _columns(new):
            problem = (
                "its optimizer works on a shard's whole rows, so the columns must split as before"
            )
        if problem:
            raise ArgumentError(f"cannot reshard table {name}: {problem}")


def _columns(sharding: Any) -> list[range]:
    shards = sharding.sharding_spec.shards
    return [range(s.shard_offsets[1], s.shard_offsets[1] + s.shard_sizes[1]) for s in shards]


def _move(
    shardings: tuple[Any, Any],
    here: list[dict[tuple[int, ...], Tensor]],
    form: tuple[torch.dtype, bool],
    env: Any,
    device: torch.device,
) -> None:
    """One state of one table. `shardings` and `here` have the old and then the new."""
    parts: list[list[list[Tensor]]] = [[[] for _ in range(env.world_size)] for _ in shardings]
    for ends in product(*[zip(s.ranks, _columns(s), strict=True) for s in shardings]):
        first, last = max(c.start for _, c in ends), min(c.stop for _, c in ends)
        for side, (rank, columns) in enumerate(ends):
            if first < last and rank == env.rank:
                whole = here[side][0, columns.start]
                part = whole[:, first - columns.start : last - columns.start] if form[1] else whole
                parts[side][ends[1 - side][0]].append(part)
    sizes = [[sum(part.nbytes for part in some) for some in side] for side in parts]
    buffers = [torch.empty(sum(side), dtype=torch.uint8, device=device) for side in sizes]
    sent, received = ([part for some in side for part in some] for side in parts)

    def packed(buffer: Tensor, pieces: list[Tensor]) -> Any:
        views = buffer.view(form[0]).split([piece.numel() for piece in pieces]) if pieces else ()
        return [(view.view(piece.shape), piece) for view, piece in zip(views, pieces, strict=True)]

    for view, part in packed(buffers[0], sent):
        view.copy_(part)
    dist.all_to_all_single(buffers[1], buffers[0], sizes[1], sizes[0], group=env.process_group)
    for view, part in packed(buffers[1], received):
        part.copy_(view)
