"""FBGEMM's table-batched embedding module for training."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, Self

import torch
from torch import Tensor

from opforge.api.embedding import checked_tables
from opforge.api.parameters import check_ranges, checked_parameters, initial_parameters
from opforge.api.spec import Spec
from opforge.compat.fbgemm import extras, options, storage
from opforge.compat.fbgemm.bounds import CheckedTables
from opforge.compat.fbgemm.flat_tables import FlatTables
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
from opforge.errors import ArgumentError, OpforgeWarning
from opforge.runtime.arguments import real_number, whole_number
from opforge.torch.embedding_ops import look_up
from opforge.torch.lookups import INDEX_TYPES, Lookups
from opforge.torch.table_module import checked_tensors, resolved
from opforge.torch.tables import storages

_BATCH = ("indices", "offsets", "per_sample_weights")
# Arguments that must be left off, and why.
_REFUSED = {
    "gather_uvm_cache_stats": "use cache_stats()",
    "ensemble_mode": "there is no ensemble optimizer",
    "emainplace_mode": "there is no optimizer that averages in place",
    "stats_reporter_config": "use cache_stats()",
    "tbe_input_multiplexer_config": "use a forward hook",
    "enable_raw_embedding_streaming": "rows are not streamed to a server",
    "is_qr_tbe": "it is for MTIA",
    "preallocated_host_buffers": "use load_state_dict(..., assign=True)",
}


class SplitTableBatchedEmbeddingBagsCodegen(FlatTables):
    """Takes FBGEMM's arguments. `optimizer` may also be a spec or its path; `optimizer_options`
    then holds its other parameters and variants, by their names in the spec. `scaler` is the
    training loop's `GradScaler`.
    """

    _tables: CheckedTables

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
        scaler: torch.amp.GradScaler | Literal[False] | None = None,
    ) -> None:
        given = dict(locals())
        _check_plain_arguments(given)
        specs, where = storage.read_specs(given)
        _warn_of_speed(given, specs)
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
        flats = {s.name: storage.lay_out(prefixes[s.name], specs, s) for s in storages(op)}
        mode = member("bounds_check_mode", bounds_check_mode, BoundsCheckMode)
        core = CheckedTables(
            made.op,
            tables,
            features,
            op.pooled,
            {n: [p if p.shape[0] else None for p in flat.places] for n, flat in flats.items()},
            [f"{p}_{memory}" for p in prefixes.values() for memory in sorted(memories - {"uvm"})],
            numbers,
            torch.initial_seed(),
            storage.cache_bytes(given, specs, op, where),
            quiet=True,
            mode=BoundsCheckMode[mode.name.removeprefix("V2_")],
            names=None if table_names is None else list(table_names),
            ignores_length=member("pooling_mode", pooling_mode, PoolingMode) is PoolingMode.MEAN,
        )
        super().__init__(op, core, where, specs, flats, isinstance(made.spec, str), scaler)
        self._decay_start = numbers.get("start_step") if self._standard else None
        self._learning_rate = float(learning_rate)
        self._set(numbers)

        self.embedding_specs = embedding_specs
        self.optimizer, self.pooling_mode, self.table_names = optimizer, pooling_mode, table_names
        self.weights_precision, self.weight_decay_mode = weights_precision, weight_decay_mode
        self.output_dtype = member("output_dtype", output_dtype, SparseType).as_int()
        self.stochastic_rounding, self.prefetch_pipeline = stochastic_rounding, prefetch_pipeline
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type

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
        indices, offsets, weights = checked_tensors(_BATCH, indices, offsets, per_sample_weights)
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            name = "identities" if hash_zch_runtime_meta is None else "runtime_meta"
            raise ArgumentError(f"hash_zch_{name} is not supported: rows are not streamed")
        sizes = self._by_rank("batch_size_per_feature_per_rank", batch_size_per_feature_per_rank)
        redirected = vbe_output is not None or vbe_output_offsets is not None
        if redirected:
            extras.check_buffer(
                vbe_output, vbe_output_offsets, sizes if self._pooled else None, self._output_dtype
            )
        if weights is not None:
            if not self._pooled or weights.shape != indices.shape:
                raise ArgumentError("per_sample_weights needs pooling, and the shape of indices")
            weights = weights.float()
        if self.embedding_table_index_type is torch.int32:
            indices = indices.int()
        if indices.dtype not in INDEX_TYPES or indices.ndim != 1:
            raise ArgumentError(
                f"indices is {indices.dtype} {list(indices.shape)}; expected one dimension of "
                "int64 or int32"
            )
        wanted = None
        if feature_requires_grad is not None and weights is not None and weights.requires_grad:
            where = self._buffers["_values"].device
            wanted = extras.wanted_features(feature_requires_grad, len(self._dims), where)
        output = look_up(self, Lookups(indices, offsets, weights, sizes), wanted)
        if redirected:
            return extras.redirect(output, sizes, self._dims, vbe_output, vbe_output_offsets)
        return output

    def _check_use(self, training: bool) -> None:
        FlatTables._check_use(self, training)
        self._tables.repairs = self._buffers["bounds_check_warning"]

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Starts to bring a later batch's rows into the cache, if there is one."""
        indices, offsets, _ = checked_tensors(_BATCH, indices, offsets, None)
        sizes = self._by_rank("batch_size_per_feature_per_rank", batch_size_per_feature_per_rank)
        if self._tables.cache_bytes is None:
            return
        self._check_use(False)
        if self.embedding_table_index_type is torch.int32:
            indices = indices.int()
        lookups = Lookups(indices.contiguous(), offsets.contiguous(), None, sizes)
        if forward_stream is not None:  # The cache has its own side stream, which leaves this one.
            forward_stream.wait_stream(torch.cuda.current_stream())
            for tensor in lookups[:2]:
                tensor.record_stream(forward_stream)
        with nullcontext() if forward_stream is None else torch.cuda.stream(forward_stream):
            self._tables.prefetch(self._stored(), lookups)

    def reset_cache_states(self) -> None:
        """Empties the cache, after writing its rows back."""
        self.flush()

    def get_learning_rate(self) -> float:
        return float(self._numbers.get("lr", self._learning_rate))

    def set_learning_rate(self, lr: float) -> None:
        if (now := self._numbers.get("lr")) is None or isinstance(lr, Tensor):
            self.update_hyper_parameters({"lr": lr})
        elif lr != now:
            check_ranges(self._op, changed := {"lr": real_number("lr", lr)}, self._numbers)
            self._set(changed)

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
            idle = {"eps", "b1", "b2", "wd", "lower_bound"} - set(self._numbers)
            for name in idle & set(numbers):
                real_number(name, numbers.pop(name))
        self._set(checked_parameters(self._op, numbers, self._numbers, stacklevel=3))

    def set_optimizer_step(self, step: int) -> None:
        self._need_optimizer("set_optimizer_step")
        step = step.item() if isinstance(step, Tensor) else step
        self._check_use(False)  # Or an earlier load would raise it again.
        self.iter.fill_(whole_number("step", step, 0, 2**62))

    def train(self, mode: bool = True) -> Self:
        if self._decay_start is not None:  # Global decay acts only in training.
            self._set({"start_step": self._decay_start if mode else math.inf})
        super().train(mode)
        return self

    def extra_repr(self) -> str:
        return f"{self._op.variant.of(self._op.name)}, {len(self.dims)} tables"


def _check_plain_arguments(given: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if given[name] not in (None, False):
            raise refuse(name, given[name], reason)
    if any(given["record_cache_metrics"] or ()):
        raise refuse("record_cache_metrics", given["record_cache_metrics"], "use cache_stats()")
    for name in ("embedding_table_index_type", "embedding_table_offset_type"):
        if given[name] not in (torch.int32, torch.int64):
            raise ArgumentError(f"{name} is {given[name]}; expected torch.int32 or torch.int64")


def _warn_of_speed(given: Mapping[str, Any], specs: Sequence[storage.TableSpec]) -> None:
    """Options that choose among FBGEMM's placements and cache policies change no result."""
    cached = any(spec.cached for spec in specs)
    algorithm = member("cache_algorithm", given["cache_algorithm"], CacheAlgorithm)
    for name, matters, instead in (
        ("cache_algorithm", cached and algorithm is not CacheAlgorithm.LRU, "the cache is LRU"),
        ("multipass_prefetch_config", cached, "a prefetch takes one pass"),
        (
            "uvm_non_rowwise_momentum",
            any(spec.memory == "dev" for spec in specs),
            "state stays with its table, so it takes device memory",
        ),
    ):
        if given[name] and matters:
            message = (
                f"{name} is not followed: {instead}. Results are the same, but speed may differ"
            )
            warnings.warn(message, OpforgeWarning, stacklevel=3)
