"""The user's own batches of ids, as an embedding workload."""

import gzip
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import ArgumentError
from opforge.paths import check_regular
from opforge.verify.inputs import Array, read_arrays


@dataclass(frozen=True, eq=False)
class GivenBatch:
    path: Path
    ids: list[Array] = field(repr=False)  # By table.
    offsets: Array = field(repr=False)
    rows: list[int] | None  # If the file tells them.

    @property
    def size(self) -> int:
        return (len(self.offsets) - 1) // len(self.ids)


def read_batches(paths: Sequence[Path], tables: int | None, batch: int | None) -> list[GivenBatch]:
    """Where a file does not tell its number of tables, `tables` or `batch` must."""
    first, *others = batches = [_batch(path, _arrays(path), tables, batch) for path in paths]
    for other in others:
        if (len(other.ids), other.size) != (len(first.ids), first.size):
            raise ArgumentError(
                f"{first.path} has {len(first.ids)} tables of {first.size} bags, but {other.path} "
                f"has {len(other.ids)} of {other.size}"
            )
    return batches


def least_rows(batches: Sequence[GivenBatch]) -> list[int]:
    by_table = zip(*(batch.ids for batch in batches), strict=True)
    return [1 + max(int(ids.max(initial=0)) for ids in each) for each in by_table]


def digest(batches: Sequence[GivenBatch]) -> str:
    found = hashlib.sha256()
    for batch in batches:
        for array in (*batch.ids, batch.offsets):
            found.update(array.tobytes())
    return found.hexdigest()[:16]


def _arrays(path: Path) -> dict[str, Array]:
    if path.name.endswith((".pt", ".pt.gz")):
        return _from_torch(path)
    if path.suffix != ".npy":
        return read_arrays(path)
    try:
        check_regular(path)
        with path.open("rb") as file:
            return {"ids": np.lib.format.read_array(file)}
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read ids from {path}: {error}") from None


def _from_torch(path: Path) -> dict[str, Array]:
    """Tensors by name, or in the order of FBGEMM's traces."""
    if find_spec("torch") is None:
        raise ArgumentError(f"reading {path} needs PyTorch; an .npz file does not")
    import torch

    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a damaged file can raise anything.
        cause = str(error) or type(error).__name__
        raise ArgumentError(f"cannot read ids from {path}: {cause}") from None
    if not isinstance(saved, dict):
        listed = saved if isinstance(saved, tuple | list) else [saved]
        saved = dict(zip(("ids", "offsets", "lengths"), listed, strict=False))
    tensors = {name: t.detach() for name, t in saved.items() if torch.is_tensor(t)}
    return {key: (t.float() if t.is_floating_point() else t).numpy() for key, t in tensors.items()}


def _batch(path: Path, arrays: dict[str, Any], tables: int | None, batch: int | None) -> GivenBatch:
    def integers(*names: str) -> Any:
        if (name := next((name for name in names if name in arrays), None)) is None:
            return None
        if arrays[name].dtype.kind not in "iu":
            raise ArgumentError(f"{path}: {name} has dtype {arrays[name].dtype}; expected integers")
        return np.atleast_1d(arrays[name]).astype(np.int64)

    ids, offsets, lengths = integers("ids", "indices"), integers("offsets"), integers("lengths")
    if ids is not None and offsets is None and lengths is None and ids.ndim == 3:
        ids, lengths = ids.ravel(), np.full(ids.shape[:2], ids.shape[2])
    if ids is None or ids.ndim != 1 or (offsets is None and lengths is None):
        held = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise ArgumentError(
            f"{path} has {held or 'no array'}; expected flat ids with offsets or lengths, or ids "
            "of the shape [tables, batch, bag]"
        )
    if offsets is None:
        offsets = np.concatenate([[0], np.cumsum(lengths)])
    if not len(ids) or ids.min() < 0:
        raise ArgumentError(f"{path} has {f'the id {ids.min()}' if len(ids) else 'no id'}")
    ends = offsets.ndim == 1 and len(offsets) > 1 and (offsets[0], offsets[-1]) == (0, len(ids))
    if not ends or (np.diff(offsets) < 0).any():
        raise ArgumentError(f"{path}: the offsets must rise from 0 to the {len(ids):,} ids")

    rows, bags = integers("rows"), len(offsets) - 1
    if rows is None and "table0" in arrays:  # As `opforge run --inputs` takes them.
        names = (f"table{number}" for number in range(len(arrays)))
        rows = np.array([len(np.atleast_1d(arrays[name])) for name in names if name in arrays])
    told = len(lengths) if lengths is not None and lengths.ndim == 2 else None
    told = len(rows) if rows is not None else told
    if not (count := told or tables or (batch and max(bags // batch, 1))):
        raise ArgumentError(f"{path} has {bags:,} bags; give --tables or --batch to divide them")
    if bags % count or tables not in (None, count) or batch not in (None, bags // count):
        raise ArgumentError(
            f"{path} has {bags:,} bags{f' for {told} tables' * bool(told)}, which is not "
            f"{tables or count} tables with {batch or 'equally many'} each"
        )
    by_table = np.split(ids, offsets[:: bags // count][1:-1])
    return GivenBatch(path, by_table, offsets, None if rows is None else rows.tolist())
