"""What a table group saves, and which saved groups it can become."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opforge.api.equations import trained_by
from opforge.api.parameters import as_held, check_each_table
from opforge.dsl import ir
from opforge.dsl.reference.signature import fingerprint, signature
from opforge.errors import ArgumentError, CheckpointError
from opforge.paths import check_regular, local_path
from opforge.runtime import tensor_file
from opforge.runtime.embedding.engine import Engine
from opforge.runtime.files import replacing
from opforge.runtime.tensor_file import Contents, Unreadable
from opforge.runtime.views import View

FORMAT_VERSION = 1
_VERSION_KEY, EXPORT_KEY = "opforge_checkpoint", "opforge_export"


@dataclass(frozen=True)
class _Metadata:
    """Each field is an entry of the file's metadata, as JSON."""

    spec: str
    signature: list[float]
    step: int
    seed: int
    parameters: dict[str, Any]  # A number, or one for each table.
    globals: dict[str, float]
    fingerprint: float | None = None


def save(path: Any, engine: Engine, parameters: Mapping[str, float]) -> None:
    op, memory, tensors = engine.plan.op, engine.memory, _tensors(engine)
    with naming("save", path, f"; the tables take {_bytes(tensors):,} bytes") as checked:
        engine.settle(changing=op.cache != op.table)  # Go on from what the file holds.
        saved = _Metadata(
            op.variant.of(op.name),
            signature(op, parameters),
            memory.read_step(),
            engine.seed,
            dict(parameters),
            {name: memory.read_value(name) for name in _globals(op)},
            fingerprint(op, parameters),
        )
        metadata = {name: json.dumps(value) for name, value in asdict(saved).items()}
        metadata[_VERSION_KEY] = str(FORMAT_VERSION)
        with replacing(checked) as file:
            tensor_file.write(file, engine.device, tensors, metadata)


def load(
    path: Any, engine: Engine, current: Mapping[str, Any], begin: Callable[[], None]
) -> dict[str, Any]:
    """Gives the saved parameters. Nothing changes before `begin` is called."""
    memory, tensors = engine.memory, _tensors(engine)
    with naming("load", path) as checked, checked.open("rb") as file:
        found = tensor_file.contents(file)
        saved = _metadata(found)
        tensor_file.check_sum(file, found, tensors)
        parameters = _match(engine.plan.op, saved, found, tensors)
        try:
            parameters = as_held(parameters, current)
        except ArgumentError as error:
            raise Unreadable(f"its {error}") from None
        if saved.seed != engine.seed and engine.workspace.recorded:
            raise Unreadable(
                f"its seed is {saved.seed}, and this group's CUDA graphs would keep {engine.seed}; "
                "load before recording them, or give the group that seed"
            )
        with naming("load", path, "; some tables have changed, so load again"):
            engine.settle(changing=True)
            begin()
            for name, stored in found.tensors.items():
                tensor_file.read_into(file, stored, engine.device, tensors[name])
    engine.seed = saved.seed
    memory.set_step(saved.step)
    engine.device.submit(memory.setting(parameters | saved.globals))
    engine.device.wait()
    return parameters


@contextmanager
def naming(action: str, path: Any, more: str = "") -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; expected a file's path")
    checked = local_path(path, CheckpointError)
    try:
        check_regular(checked)
        yield checked
    except (OSError, Unreadable) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot {action} {os.fspath(path)}: {cause}{more}") from None


def _metadata(found: Contents) -> _Metadata:
    version = found.metadata.get(_VERSION_KEY)
    if EXPORT_KEY in found.metadata:
        raise Unreadable("it was exported for serving, and training cannot go on from it")
    if version is None:
        raise Unreadable("opforge did not save it; pass its arrays to `write` instead")
    if version != str(FORMAT_VERSION):
        raise Unreadable(
            f"its format is version {version}, and this opforge reads up to {FORMAT_VERSION}"
        )
    try:
        names = found.metadata.keys() & _Metadata.__match_args__
        saved = _Metadata(**{name: json.loads(found.metadata[name]) for name in names})
        lists = {name: tuple(x) for name, x in saved.parameters.items() if isinstance(x, list)}
        return replace(saved, parameters=saved.parameters | lists)
    except (TypeError, ValueError, AttributeError):
        raise Unreadable("its metadata is damaged") from None


def _match(
    op: ir.Embedding, saved: _Metadata, found: Contents, tensors: Mapping[str, View]
) -> dict[str, float]:
    """Refuses another spec or other tables. A parameter that is newer than the file is default."""

    def refuse(difference: str) -> Unreadable:
        return Unreadable(
            f"{difference}. It is from `{saved.spec}`; this is `{op.variant.of(op.name)}`"
        )

    for name in {**tensors, **found.tensors}:
        theirs, ours = (_form(side.get(name)) for side in (found.tensors, tensors))
        if theirs != ours:
            raise refuse(f"{name} is {theirs} in the file, and {ours} in this group")
    wanted = {param.name: param.default for param in op.params if param.used} | saved.parameters
    parameters = {name: value for name, value in wanted.items() if value is not None}
    names = {param.name for param in op.params if param.used} | _globals(op)
    if odd := sorted(names ^ {*parameters, *saved.globals}):
        raise refuse(f"only one of the two specs has {odd[0]}")
    if not trained_by(op, saved.spec, saved.parameters, saved.signature, saved.fingerprint):
        raise refuse("its spec looks up or updates rows by other equations")
    # A file with no fingerprint is older than ranges, and goes on as it was trained.
    if saved.fingerprint is not None:
        try:
            check_each_table(op, parameters, {})
        except ArgumentError as error:
            raise Unreadable(str(error)) from None
    return parameters


def _tensors(engine: Engine) -> dict[str, View]:
    return {
        f"table.{table}" + f".{name}" * (name != "w"): engine.memory.view(name, table)
        for name, arrays in engine.memory.arrays.items()
        for table in range(len(arrays))
    }


def _form(tensor: View | tensor_file.Stored | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _bytes(tensors: Mapping[str, View]) -> int:
    return sum(view.nbytes for view in tensors.values())


def _globals(op: ir.Embedding) -> set[str]:
    return {aggregate.name for aggregate in op.optimizer.aggregates} if op.optimizer else set()
