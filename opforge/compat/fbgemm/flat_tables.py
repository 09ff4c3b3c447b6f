"""The drop-in's buffers under FBGEMM's names: views of them, and its state_dict."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from opforge.compat.fbgemm import storage
from opforge.dsl import ir
from opforge.dsl.reference.signature import fingerprint, same_fingerprint
from opforge.errors import ArgumentError, CheckpointError
from opforge.runtime.arguments import whole_number
from opforge.runtime.torch_device import TORCH_DTYPES
from opforge.torch.table_module import TableModule, draw
from opforge.torch.tables import Tables, storages

_METADATA_VERSION = 1
_ORDER = ("momentum1", "momentum2", "prev_iter", "row_counter")
# FBGEMM 1.6 saves these scratch buffers, even with streaming off.
_STREAMING = [
    f"res_{name}"
    for name in ("indices", "weights", "identities", "runtime_meta", "count", "copy_done")
]


class FlatTables(TableModule):
    """`flats` are by "w" or a state's name. A `standard` optimizer is one that FBGEMM has."""

    _ANCHOR = "placeholder_autograd_tensor"
    iter: Tensor  # How many updates have finished.
    max_counter: Tensor
    bounds_check_warning: Tensor

    def __init__(
        self,
        op: ir.Embedding,
        tables: Tables,
        where: torch.device,
        specs: Sequence[storage.TableSpec],
        flats: Mapping[str, storage.Flat],
        standard: bool,
        scaler: Any,
    ) -> None:
        super().__init__(op, tables, where, op.optimizer is None, scaler)
        self._flats, self._standard = flats, standard
        self._decay = dict(op.variant.values).get("decay")
        self._described: dict[str, list[int]] = {}
        self.feature_table_map = list(tables.features)
        self.dims = tuple(spec.dim for spec in specs)
        self.total_D, self.max_D = self._width, max(self.dims)
        self.total_hash_size = sum(spec.rows for spec in specs)
        self.placeholder_autograd_tensor = nn.Parameter(self._values.new_empty(0))
        for kept in storages(op):
            self._register_flat(kept, specs)
        self._register_descriptions(specs)
        self._register_counters()
        self._link()

    @property
    def current_device(self) -> torch.device:
        return self._values.device

    @property
    def use_cpu(self) -> bool:
        return bool(self._values.is_cpu)

    def split_embedding_weights(self) -> list[Tensor]:
        """A view of each table. Cached rows are written back first."""
        return self._views("w")

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weights in self.split_embedding_weights():
            draw(weights, min_val, max_val, None)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Views by table, and then in the order momentum1, momentum2, prev_iter, row_counter."""
        return [list(states.values()) for states in self._states("split_optimizer_states")]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Views by table, under the names of PyTorch's optimizers, or of a user's spec."""
        by_table = self._states("get_optimizer_state")
        if not self._standard:
            return by_table
        if "m" in self._flats:
            names = {
                "m": "exp_avg" if "v" in self._flats else "momentum_buffer",
                "v": "exp_avg_sq",
            }
        else:
            names = {"v": "sum"}
        names |= {"last": "prev_iter", "count": "row_counter"}
        more = {"iter": self.iter} if self._decay in ("global", "adagradw") else {}
        return [{names[n]: tensor for n, tensor in states.items()} | more for states in by_table]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._need_optimizer("get_optimizer_buffer")
        if state not in self._buffers:
            raise ArgumentError(f"state is {state!r}, and there is no such buffer")
        self.flush()
        return self._buffers[state]

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The three flat tensors of `weights` or a state, and each table's location and offset."""
        if prefix not in (known := [flat.prefix for flat in self._flats.values()]):
            raise ArgumentError(f"prefix is {prefix!r}; this module has {', '.join(known)}")
        self.flush()
        dev, host, uvm = (self._tensor(f"{prefix}_{memory}") for memory in storage.MEMORIES)
        locations = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, locations, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        return [self.get_states(self._flats[name].prefix) for name in ("w", *self._state_names())]

    @torch.no_grad()
    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes rows, and starts their state anew. Waits."""
        self._need_optimizer("reset_embedding_weight_momentum")
        bounds, features = pruned_indices_offsets.tolist(), self.feature_table_map
        views = {name: self._views(name) for name in self._flats}
        chosen = []
        for feature, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            table = features[whole_number("logical_table_ids", feature, 0, len(features) - 1)]
            buffer = whole_number("buffer_ids", buffer, 0, len(bounds) - 2)
            weights = views["w"][table]
            rows = pruned_indices[bounds[buffer] : bounds[buffer + 1]].to(weights.device).long()
            if ((rows < 0) | (rows >= len(weights))).any():
                raise ArgumentError(f"pruned_indices must be rows of table {table}")
            chosen.append((table, rows))
        for table, rows in chosen:
            for name, each in views.items():
                each[table][rows] = self._initial[name]

    def _views(self, name: str) -> list[Tensor]:
        self.flush()
        return [place.of(self._tensor(place.tensor)) for place in self._flats[name].places]

    def _state_names(self) -> list[str]:
        names = list(self._flats)[1:]
        if self._standard:
            names.sort(key=lambda name: _ORDER.index(self._flats[name].prefix))
        return names

    def _states(self, caller: str) -> list[dict[str, Tensor]]:
        self._need_optimizer(caller)
        names = self._state_names()
        by_table = zip(*map(self._views, names), strict=True)
        return [dict(zip(names, states, strict=True)) for states in by_table]

    def _need_optimizer(self, caller: str) -> None:
        if self._op.optimizer is None:
            raise NotImplementedError(f"{caller} needs an optimizer, and this module has none")

    def _register_flat(self, kept: ir.Storage, specs: Sequence[storage.TableSpec]) -> None:
        prefix, places, sizes = self._flats[kept.name]
        for memory, size in sizes.items():
            name = f"{prefix}_{memory}"
            tensor = self._allocate(name, (size,), TORCH_DTYPES[kept.dtype])
            tensor.fill_(self._initial[kept.name])
            if self._sparse and name in self._tables.on_device:
                self.register_parameter(name, nn.Parameter(tensor.view(-1, self.max_D)))
            else:
                self.register_buffer(name, tensor)
        locations = [spec.location for spec in specs]
        setattr(self, f"{prefix}_physical_placements", locations)
        setattr(self, f"{prefix}_physical_offsets", [place.offset for place in places])
        self._describe(f"{prefix}_offsets", [places[t].offset for t in self.feature_table_map])
        self._describe(f"{prefix}_placements", [locations[t] for t in self.feature_table_map], 32)

    def _register_descriptions(self, specs: Sequence[storage.TableSpec]) -> None:
        """The rest of FBGEMM's state_dict, so that each library loads the other's."""
        firsts, features = [0, *accumulate(spec.rows for spec in specs)], self.feature_table_map
        self._describe("D_offsets", [0, *accumulate(self._dims)], 32)
        self._describe("hash_size_cumsum", [*(firsts[t] for t in features), firsts[-1]])
        self._describe("rows_per_table", [specs[t].rows for t in features])
        self._describe("feature_dims", self._dims)
        self._describe("bounds_check_warning", [0])
        self._describe("table_wise_cache_miss", [])
        self.register_buffer("lxu_cache_weights", self._values.new_empty(0, 0))

    def _register_counters(self) -> None:
        kept = not self._standard or {"m", "v"} <= set(self._flats) or self._decay == "global"
        self.register_buffer("iter", self._step.new_zeros(1), persistent=kept)
        counts = self._standard and {"last", "count"} <= set(self._flats)
        self.register_buffer("max_counter", self._values.new_ones(1), persistent=counts)
        aggregates = self._op.optimizer.aggregates if self._op.optimizer else ()
        self._globals = {  # The slot of each table-wide value, by its buffer.
            "max_counter" if self._standard else f"global_{a.name}": self._slots[a.name]
            for a in aggregates
        }
        for name in () if self._standard else self._globals:
            self.register_buffer(name, self._values.new_zeros(1))

    def _describe(self, name: str, values: Sequence[int], bits: int = 64) -> None:
        dtype = torch.int64 if bits == 64 else torch.int32
        self._described[name] = [*map(int, values)]
        self.register_buffer(name, self._values.new_tensor(self._described[name], dtype=dtype))

    def _link(self) -> None:
        super()._link()
        self._alias("iter", self._step.data[:1])
        for name, slot in self._globals.items():
            self._alias(name, self._values.data[slot : slot + 1])
        stamps = self._stamps()
        self._watch(*stamps, *["max_counter"] * bool(stamps))

    def _leave_meta(self, where: torch.device) -> None:
        super()._leave_meta(where)
        if "max_counter" in self._non_persistent_buffers_set:
            self.max_counter.fill_(1)

    @torch.no_grad()
    def _reset_state(self) -> None:
        super()._reset_state()
        self.max_counter.fill_(1)
        for name, values in self._described.items():
            self._buffers[name].copy_(torch.tensor(values, dtype=torch.int64, device="cpu"))
        for name, flat in self._flats.items():
            for memory in flat.sizes:
                self._tensor(f"{flat.prefix}_{memory}").fill_(self._initial[name])

    def _stamps(self) -> list[str]:
        """Those with each row's last step, where FBGEMM's state_dict has no `iter`."""
        if "last" not in self._flats or "iter" not in self._non_persistent_buffers_set:
            return []
        names = (f"prev_iter_{memory}" for memory in storage.MEMORIES)
        return [name for name in names if self._buffers[name].numel()]

    def _take_up_writes(self) -> None:
        """The step is at least that of any row's last update."""
        if self._watched.has_changed(self.max_counter):
            self.iter.zero_()  # Only a load writes to that, and it may go back in time.
        for name in self._stamps():
            self.iter.copy_(self.iter.maximum(self._buffers[name].max().to(self.iter)))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """FBGEMM refuses keys that it lacks, so the rest goes in PyTorch's metadata."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata") and not self._values.is_meta:
            destination._metadata.setdefault(prefix[:-1], {})["opforge"] = {
                "version": _METADATA_VERSION,
                "iter": self.iter,
                "seed": self._tables.seed,
                "parameters": sorted(self._numbers),
                "fingerprint": _fingerprint(self._op, tuple(sorted(self._numbers))),
            }

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        saved, errors = arguments[0].get("opforge"), arguments[-1]
        for name in ("D_offsets", "hash_size_cumsum", "weights_offsets"):
            theirs, ours = state_dict.get(prefix + name), self._described[name]
            if theirs is not None and not theirs.is_meta and theirs.tolist() != ours:
                errors.append(f"{prefix}{name} is {theirs.tolist()}, and {ours} here")
                return
        states = [f"{prefix}{flat.prefix}_dev" for flat in list(self._flats.values())[1:]]
        if saved and saved["version"] > _METADATA_VERSION:
            raise CheckpointError(
                f"the state_dict's metadata is version {saved['version']}, and this opforge reads "
                f"up to {_METADATA_VERSION}"
            )
        if saved and any(key in state_dict for key in states):
            here = _fingerprint(self._op, tuple(saved["parameters"]))
            if not same_fingerprint(saved["fingerprint"], here):
                raise CheckpointError(
                    "the state_dict's optimizer state was trained by other equations than "
                    f"`{self._op.variant.of(self._op.name)}`. Load only its weights_ keys, with "
                    "strict=False; or pass dict(state_dict) if the state means the same here"
                )
        for name in _STREAMING:
            state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _finish_load(self, given: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        saved = metadata.get("opforge")
        if self._values.is_meta or not given.keys() >= {*self._tables.on_device, *self._on_host}:
            return self._take_up_writes()
        if saved and not self._tables.recorded:
            self._tables.reseed(saved["seed"])
        if "iter" not in given and saved and saved["iter"].data_ptr() != self.iter.data_ptr():
            self.iter.copy_(saved["iter"])
        elif self._stamps():
            self.iter.zero_()
            self._take_up_writes()


_fingerprint = lru_cache(64)(fingerprint)
