"""FBGEMM's table-batched embedding module for training."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from opforge.api.embedding import checked_tables
from opforge.api.parameters import checked_parameters, initial_parameters
from opforge.api.spec import Spec
from opforge.compat.fbgemm import options, storage
from opforge.compat.fbgemm.bounds import CheckedTables, repaired
from opforge.compat.fbgemm.options import (
    BoundsCheckMode,
    CacheAlgorithm,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member,
)
from opforge.compat.fbgemm.recipe import PARAMETERS, Default, recipe, refuse
from opforge.errors import ArgumentError
from opforge.runtime.arguments import real_number, whole_number
from opforge.runtime.torch_device import TORCH_DTYPES
from opforge.torch.table_module import TableModule, check_tensors, draw, resolved
from opforge.torch.tables import BatchSizes, Lookups, storages

# Arguments that must be left off, and why.
_REFUSED = {
    "gather_uvm_cache_stats": "use cache_stats()",
    "ensemble_mode": "there is no ensemble optimizer",
    "emainplace_mode": "there is no optimizer that averages in place",
    "use_experimental_tbe": "it selects one of FBGEMM's kernels",
    "stats_reporter_config": "use cache_stats()",
    "multipass_prefetch_config": "a prefetch takes one pass",
    "tbe_input_multiplexer_config": "use a forward hook",
    "enable_raw_embedding_streaming": "rows are not streamed to a server",
    "is_qr_tbe": "it is for MTIA",
    "preallocated_host_buffers": "use load_state_dict(..., assign=True)",
}
_ORDER = ("momentum1", "momentum2", "prev_iter", "row_counter")
_KEEP_ITER = ("ADAM", "LAMB", "PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB")


class SplitTableBatchedEmbeddingBagsCodegen(TableModule):
    """Takes FBGEMM's arguments. `optimizer` may also be a spec or its path; `optimizer_options`
    then holds its other parameters and variants, by their names in the spec.
    """

    _tables: CheckedTables
    iter: Tensor
    bounds_check_warning: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, Any, Any]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType | Spec | str | os.PathLike[str] = OptimType.EXACT_SGD,
        record_cache_metrics: options.RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = Default(1.0),
        max_norm: float = Default(0.0),
        learning_rate: float = Default(0.01),
        eps: float = Default(1e-8),
        momentum: float = Default(0.9),
        weight_decay: float = Default(0.0),
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = Default(0.001),
        beta1: float = Default(0.9),
        beta2: float = Default(0.999),
        ensemble_mode: options.EnsembleModeDefinition | None = None,
        emainplace_mode: options.EmainplaceModeDefinition | None = None,
        counter_based_regularization: options.CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: options.CowClipDefinition | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: Any = None,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: Mapping[str, SparseType] | None = None,
        multipass_prefetch_config: options.MultiPassPrefetchConfig | None = None,
        global_weight_decay: options.GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: options.UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: Any = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: Sequence[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: Any = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: Mapping[str, Tensor] | None = None,
        *,
        optimizer_options: Mapping[str, object] | None = None,
    ) -> None:
        given = dict(locals())
        _check_plain_arguments(given)
        specs, where = storage.read_specs(given)
        made = recipe(given, any(spec.cached for spec in specs))
        op = resolved(made.op(False), where)
        try:
            tables, _, features = checked_tables(op, [s.table for s in specs], feature_table_map)
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("features", "feature_table_map")) from None
        numbers = initial_parameters(op, made.parameters, stacklevel=3)
        memories = {spec.memory for spec in specs}
        if op.optimizer is None and (len({spec.dim for spec in specs}) > 1 or "uvm" in memories):
            raise refuse("optimizer", optimizer, "it needs tables of one dim, none of them MANAGED")
        prefixes = {s.name: made.prefixes.get(s.name, f"state_{s.name}") for s in storages(op)}
        prefixes["w"] = "weights"
        flats = {s.name: storage.lay_out(specs, s) for s in storages(op)}
        places = {n: storage.places_of(prefixes[n], specs, flat) for n, flat in flats.items()}
        mode = member("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
        core = CheckedTables(
            made.op,
            tables,
            features,
            {name: [p if p.shape[0] else None for p in some] for name, some in places.items()},
            [f"{p}_{memory}" for p in prefixes.values() for memory in sorted(memories - {"uvm"})],
            torch.initial_seed(),
            storage.cache_bytes(given, specs, op, where),
            quiet=True,
            mode=BoundsCheckMode[mode.name.removeprefix("V2_")],
        )
        super().__init__(op, core, where, sparse=op.optimizer is None)
        self._op, self._places, self._prefixes = op, places, prefixes
        self._standard = isinstance(made.spec, str)
        self._kind = member("optimizer", optimizer, OptimType).name if self._standard else op.name
        self._mean = member("pooling_mode", pooling_mode, PoolingMode) is PoolingMode.MEAN
        self._decay_start = numbers.get("start_step") if self._standard else None
        self._learning_rate = float(learning_rate)
        self._described: dict[str, list[int]] = {}
        self._set(numbers)

        self.embedding_specs, self.feature_table_map = embedding_specs, list(features)
        self.optimizer, self.pooling_mode, self.table_names = optimizer, pooling_mode, table_names
        self.weights_precision, self.weight_decay_mode = weights_precision, weight_decay_mode
        self.output_dtype = member("output_dtype", output_dtype, SparseType).as_int()
        self.stochastic_rounding, self.prefetch_pipeline = stochastic_rounding, prefetch_pipeline
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type
        self.dims = tuple(spec.dim for spec in specs)
        self.total_D, self.max_D = self._width, max(self.dims)
        self.total_hash_size = sum(spec.rows for spec in specs)
        self.placeholder_autograd_tensor = nn.Parameter(self._values.new_empty(0))
        for kept in storages(op):
            self._register_flat(prefixes[kept.name], kept, specs, flats[kept.name])
        self._register_descriptions(specs)
        self._link()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks up and pools. Its backward updates the tables."""
        check_tensors(indices=indices, offsets=offsets, per_sample_weights=per_sample_weights)
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            name = "identities" if hash_zch_runtime_meta is None else "runtime_meta"
            raise ArgumentError(f"hash_zch_{name} is not supported: rows are not streamed")
        sizes = self._by_rank("batch_size_per_feature_per_rank", batch_size_per_feature_per_rank)
        redirected = vbe_output is not None or vbe_output_offsets is not None
        if redirected:
            self._check_redirection(sizes, vbe_output, vbe_output_offsets)
        weights, buffers = per_sample_weights, self._buffers
        if weights is not None:
            if not self._pooled or weights.shape != indices.shape:
                raise ArgumentError("per_sample_weights needs pooling, and the shape of indices")
            weights = weights.float()
        if self.embedding_table_index_type is torch.int32:
            indices = indices.int()
        ids, offsets, step = repaired(
            self._tables, buffers["iter"], buffers["bounds_check_warning"], indices, offsets, sizes
        )
        scaled = self._mean or feature_requires_grad is not None
        if scaled and weights is not None and weights.requires_grad:
            weights = self._with_scaled_gradient(weights, offsets, sizes, feature_requires_grad)
        anchor = None if self._sparse else self._parameters["placeholder_autograd_tensor"]
        output = self._look_up(anchor, step, Lookups(ids, offsets, weights, sizes))
        return (
            self._redirect(output, sizes, vbe_output, vbe_output_offsets) if redirected else output
        )

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Starts to bring a later batch's rows into the cache, if there is one."""
        check_tensors(indices=indices, offsets=offsets)
        sizes = self._by_rank("batch_size_per_feature_per_rank", batch_size_per_feature_per_rank)
        if self._tables.cache_bytes is None:
            return
        if self.embedding_table_index_type is torch.int32:
            indices = indices.int()
        lookups = Lookups(indices.contiguous(), offsets.to(indices.dtype).contiguous(), None, sizes)
        if forward_stream is not None:  # The cache has its own side stream, which leaves this one.
            forward_stream.wait_stream(torch.cuda.current_stream())
            for tensor in lookups[:2]:
                tensor.record_stream(forward_stream)
        with nullcontext() if forward_stream is None else torch.cuda.stream(forward_stream):
            self._tables.prefetch(self._stored(self.iter), lookups)

    def reset_cache_states(self) -> None:
        """Empties the cache without writing its rows back."""
        self._tables.discard()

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
        if "m" in self._places:
            names = {
                "m": "exp_avg" if "v" in self._places else "momentum_buffer",
                "v": "exp_avg_sq",
            }
        else:
            names = {"v": "sum"}
        names |= {"last": "prev_iter", "count": "row_counter"}
        lazy = dict(self._op.variant.values).get("decay") in ("global", "adagradw")
        more = {"iter": self.iter} if lazy else {}
        return [{names[n]: tensor for n, tensor in states.items()} | more for states in by_table]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._need_optimizer("get_optimizer_buffer")
        if state not in self._buffers:
            raise ArgumentError(f"state is {state!r}, and there is no such buffer")
        self.flush()
        return self._buffers[state]

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The three flat tensors of `weights` or a state, and each table's location and offset."""
        if prefix not in self._prefixes.values():
            known = ", ".join(self._prefixes.values())
            raise ArgumentError(f"prefix is {prefix!r}; this module has {known}")
        self.flush()
        dev, host, uvm = (self._tensor(f"{prefix}_{memory}") for memory in storage.MEMORIES)
        locations = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, locations, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        return [self.get_states(self._prefixes[name]) for name in ("w", *self._state_names())]

    def get_learning_rate(self) -> float:
        return self._numbers.get("lr", self._learning_rate)

    def set_learning_rate(self, lr: float) -> None:
        if self._numbers.get("lr") != lr:
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Takes FBGEMM's names, and those of a user's spec."""
        self._need_optimizer("update_hyper_parameters")
        numbers = {
            name if name in self._slots else PARAMETERS.get(name, name): (
                value.item() if isinstance(value, Tensor) else value
            )
            for name, value in params_dict.items()
        }
        if self._standard:  # As in FBGEMM, an optimizer takes numbers that it has no use for.
            for name in {"eps", "b1", "b2", "wd", "lower_bound"} & set(numbers) - set(
                self._numbers
            ):
                real_number(name, numbers.pop(name))
        self._set(checked_parameters(self._op, numbers, stacklevel=3))

    def set_optimizer_step(self, step: int) -> None:
        self._need_optimizer("set_optimizer_step")
        step = step.item() if isinstance(step, Tensor) else step
        self.iter.fill_(whole_number("step", step, 0, 2**62))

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
        views = {name: self._views(name) for name in self._places}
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

    def train(self, mode: bool = True) -> Self:
        if self._decay_start is not None:  # Global decay acts only in training.
            self._set({"start_step": self._decay_start if mode else math.inf})
        super().train(mode)
        return self

    def extra_repr(self) -> str:
        return f"{self._op.variant.of(self._op.name)}, {len(self.dims)} tables"

    def _views(self, name: str) -> list[Tensor]:
        self.flush()
        return [place.of(self._tensor(place.tensor)) for place in self._places[name]]

    def _state_names(self) -> list[str]:
        names = list(self._places)[1:]
        return (
            sorted(names, key=lambda n: _ORDER.index(self._prefixes[n]))
            if self._standard
            else names
        )

    def _states(self, caller: str) -> list[dict[str, Tensor]]:
        self._need_optimizer(caller)
        names = self._state_names()
        by_table = zip(*map(self._views, names), strict=True)
        return [dict(zip(names, states, strict=True)) for states in by_table]

    def _need_optimizer(self, caller: str) -> None:
        if self._op.optimizer is None:
            raise NotImplementedError(f"{caller} needs an optimizer, and this module has none")

    def _register_flat(
        self, prefix: str, kept: Any, specs: Sequence[storage.TableSpec], flat: storage.Flat
    ) -> None:
        for memory, size in flat.sizes.items():
            name = f"{prefix}_{memory}"
            tensor = self._allocate(name, (size,), TORCH_DTYPES[kept.dtype]).fill_(kept.initial)
            if self._sparse and name in self._tables.on_device:
                self.register_parameter(name, nn.Parameter(tensor.view(-1, self.max_D)))
            else:
                self.register_buffer(name, tensor)
        locations = [spec.location for spec in specs]
        setattr(self, f"{prefix}_physical_placements", locations)
        setattr(self, f"{prefix}_physical_offsets", flat.offsets)
        self._describe(f"{prefix}_offsets", [flat.offsets[t] for t in self.feature_table_map])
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
        kept = not self._standard or self._kind in _KEEP_ITER or self._decay_start is not None
        self.register_buffer("iter", self.bounds_check_warning.clone(), persistent=kept)

    def _describe(self, name: str, values: Sequence[int], bits: int = 64) -> None:
        dtype = torch.int64 if bits == 64 else torch.int32
        self._described[name] = [*map(int, values)]
        self.register_buffer(name, self._values.new_tensor(self._described[name], dtype=dtype))

    def _globals(self) -> dict[str, tuple[int, int]]:
        """By its key in the state_dict: each table-wide value's slot, and what is added to it."""
        if not self._standard:
            aggregates = self._op.optimizer.aggregates if self._op.optimizer else ()
            return {f"global_{a.name}": (self._slots[a.name], 0) for a in aggregates}
        if not {"last", "count"} <= set(self._places):
            return {}
        # CowClip has the key and no use for it, so it gets the spare slot.
        return {"max_counter": (self._slots.get("max_count", len(self._slots)), 1)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, (slot, added) in self._globals().items():
            destination[prefix + key] = self._values[slot : slot + 1] + added

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        missing, errors = arguments[2], arguments[4]
        for name in ("D_offsets", "hash_size_cumsum", "weights_offsets"):
            theirs, ours = state_dict.get(prefix + name), self._described[name]
            if theirs is not None and not theirs.is_meta and theirs.tolist() != ours:
                errors.append(f"{prefix}{name} is {theirs.tolist()}, and {ours} here")
                return
        saved = {key: state_dict.pop(prefix + key, None) for key in self._globals()}
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        for key, (slot, added) in self._globals().items():
            if saved[key] is None:
                missing.append(prefix + key)
            else:
                self._values.data[slot : slot + 1] = saved[key] - added

    def _with_scaled_gradient(
        self, weights: Tensor, offsets: Tensor, sizes: BatchSizes, wanted: Tensor | None
    ) -> Tensor:
        """FBGEMM's gradient of a weight lacks the 1 / length of a mean, and can be turned off."""
        factors = offsets.diff().float() if self._mean else weights.new_ones(len(offsets) - 1)
        if wanted is not None:
            features = len(self._dims)
            if wanted.shape != (features,):
                raise ArgumentError(f"feature_requires_grad must have the shape ({features},)")
            bags = [len(factors) // features] * features if sizes is None else [*map(sum, sizes)]
            each = zip(factors.split(bags), wanted.to(factors.device) != 0, strict=True)
            factors = torch.cat([some * counts for some, counts in each])
        positions = torch.arange(len(weights), dtype=offsets.dtype, device=offsets.device)
        owners = torch.searchsorted(offsets, positions, right=True)
        fixed = weights.detach()
        return fixed + (weights - fixed) * nn.functional.pad(factors, (1, 1))[owners]

    def _check_redirection(self, sizes: BatchSizes, buffer: Any, starts: Any) -> None:
        if sizes is None or buffer is None or starts is None or not self._pooled:
            raise ArgumentError(
                "vbe_output and vbe_output_offsets need each other, pooling, and "
                "batch_size_per_feature_per_rank"
            )
        if buffer.dim() != 1 or buffer.dtype != self._output_dtype:
            raise ArgumentError(f"vbe_output must have one dimension of {self._output_dtype}")
        if starts.shape != (len(sizes[0]), len(sizes)):
            raise ArgumentError("vbe_output_offsets must have the shape (ranks, features)")

    def _redirect(self, output: Tensor, sizes: Any, buffer: Any, starts: Any) -> Tensor:
        """Copies each block of `output` to its start in `buffer`."""
        ranks = range(len(sizes[0]))
        lengths = [row[r] * dim for r in ranks for row, dim in zip(sizes, self._dims, strict=True)]
        counts = torch.tensor(lengths, device=output.device)
        shifts = starts.flatten().to(output.device) - (counts.cumsum(0) - counts)
        places = shifts.repeat_interleave(counts, output_size=len(output))
        return buffer.index_copy_(
            0, places + torch.arange(len(output), device=output.device), output
        )


def _check_plain_arguments(given: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if given[name] not in (None, False):
            raise refuse(name, given[name], reason)
    if any(given["record_cache_metrics"] or ()):
        raise refuse("record_cache_metrics", given["record_cache_metrics"], "use cache_stats()")
    for name in ("embedding_table_index_type", "embedding_table_offset_type"):
        if given[name] not in (torch.int32, torch.int64):
            raise ArgumentError(f"{name} is {given[name]}; expected torch.int32 or torch.int64")
