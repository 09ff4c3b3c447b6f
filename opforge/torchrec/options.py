"""Each table's arguments of the drop-in, and their way through TorchRec's `fused_params`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchrec.distributed.types import ShardingType

from opforge.api.spec import Spec, load
from opforge.dsl import ir
from opforge.errors import ArgumentError
from opforge.torchrec.optimizers import options_of

_SPLIT_BAGS = ("row_wise", "table_row_wise", "grid_shard")
_SPLIT_ROWS = ("column_wise", "table_column_wise", "grid_shard")
_MARKS = ("_optimizer_classes", "_optimizer_kwargs")  # Of `apply_optimizer_in_backward`.


@dataclass(frozen=True, eq=False)
class Sealed:
    """A spec or a dict. TorchRec copies options, and puts tables with equal ones in one kernel."""

    value: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sealed":
        return self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sealed):
            return False
        equal = isinstance(self.value, Mapping) and self.value == other.value
        return bool(equal or self.value is other.value)

    def __hash__(self) -> int:
        return hash(frozenset(self.value)) if isinstance(self.value, Mapping) else id(self.value)


_OMITTED = Sealed(None)  # An option of the sharder's that is not for this table.


def has_spec(options: Mapping[str, Any]) -> bool:
    return isinstance(options.get("optimizer"), Spec | str | os.PathLike)


def own_options(weight: Any, shared: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those that tell a table's spec, if it has one."""
    own: Mapping[str, Any] = next(iter(getattr(weight, _MARKS[1], ())), {})
    if "optimizer" not in own:
        return {**shared, **own}
    return {**shared, **own} if own["optimizer"] == shared.get("optimizer") else own


def unfit_shardings(options: Mapping[str, Any]) -> dict[str, str]:
    """The sharding types that would change what a spec means, and why."""
    if not has_spec(options):
        return {}
    spec = given if isinstance(given := options["optimizer"], Spec) else load(given)
    axes = {axis for each in spec.ops.values() for axis in each} - {"pooling"}
    variant = {k: v for k, v in (options.get("optimizer_options") or {}).items() if k in axes}
    op, unfit = spec.op(**variant)._expected, dict[str, str]()
    if not isinstance(op, ir.Embedding):
        return unfit
    for state in op.optimizer.states if op.optimizer else ():
        if state.block > 1:
            raise ArgumentError(
                f"{op.name}'s state {state.name} has a value for each block of columns, which "
                "TorchRec's checkpoints cannot shard; use opforge.torch.EmbeddingTables"
            )
    if op.pooling or "bag_len" in ir.inputs_of(op.coef):
        unfit |= dict.fromkeys(_SPLIT_BAGS, f"the pooling of {op.name} needs each bag whole")
    if op.pooling and any(map(ir.spans_row, op.pooling.nodes())):
        unfit |= dict.fromkeys(_SPLIT_ROWS, f"the pooling of {op.name} needs each row whole")
    return unfit


def sealed(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: Sealed(v) if isinstance(v, Spec | Mapping) else v for k, v in options.items()}


def unsealed(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if value is not _OMITTED}
    return {k: v.value if isinstance(v, Sealed) else v for k, v in kept.items()}


@contextmanager
def tables_own(
    tables: Mapping[str, Any], plan: Mapping[str, Any], shared: Mapping[str, Any]
) -> Iterator[None]:
    """While TorchRec reads what `apply_optimizer_in_backward` left on the tables, it finds ours."""
    marked = {name: t.weight for name, t in tables.items() if hasattr(t.weight, _MARKS[0])}
    chosen = {name: _of_table(name, weight, plan[name], shared) for name, weight in marked.items()}
    before = {name: [getattr(weight, mark) for mark in _MARKS] for name, weight in marked.items()}
    try:
        for name, weight in marked.items():
            own = dict.fromkeys(shared, _OMITTED) | sealed(chosen[name])
            vars(weight).update(zip(_MARKS, ([None], [own]), strict=True))
        yield
    finally:
        for name, weight in marked.items():
            vars(weight).update(zip(_MARKS, before[name], strict=True))


def _of_table(name: str, weight: Any, sharding: Any, shared: Mapping[str, Any]) -> dict[str, Any]:
    kinds, arguments = (getattr(weight, mark) for mark in _MARKS)
    if len(kinds) != 1:
        raise ArgumentError(f"table {name} has {len(kinds)} optimizers in backward; expected one")
    own = dict(arguments[0])
    if "scaler" in own:
        raise ArgumentError(f"table {name} has a scaler; give it to the sharder's fused_params")
    if sharding.sharding_type == ShardingType.DATA_PARALLEL.value:
        if has_spec(own):
            raise ArgumentError(
                f"table {name} is data_parallel, so its spec would not train it; shard it"
            )
        return dict(shared)
    if "optimizer" in own:
        same = own["optimizer"] == shared.get("optimizer")
        own = {k: v for k, v in shared.items() if same or k != "optimizer_options"} | own
    elif has_spec(shared):
        raise ArgumentError(
            f"table {name} has {kinds[0].__name__} from apply_optimizer_in_backward, and a spec "
            'from fused_params. Drop one, or give the table its own argument "optimizer"'
        )
    else:
        own = options_of(kinds[0], own, shared)
    if "lr" in own:
        own["learning_rate"] = own.pop("lr")
    return own
