"""FBGEMM's enums and option classes. Its own are accepted too, and are read by name."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch

from opforge.errors import ArgumentError

E = TypeVar("E", bound=Enum)


def member(name: str, value: Any, kind: type[E]) -> E:
    """Our member of `kind` that stands for `value`: ours, FBGEMM's, or the number of one."""
    if isinstance(value, Enum):
        if type(value).__name__ == kind.__name__ and value.name in kind.__members__:
            return kind[value.name]
    elif isinstance(value, Integral) and value in [known.value for known in kind]:
        return kind(int(value))
    raise ArgumentError(f"{name} is {value!r:.60}; expected a member of {kind.__name__}")


class _Named(Enum):
    def __str__(self) -> str:
        return str(self.value)


class EmbOptimType(_Named):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


OptimType = EmbOptimType


class SparseType(_Named):
    """In the order of their numbers."""

    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    FP8 = "fp8"
    MX4 = "mx4"
    NFP8 = "nfp8"

    def as_int(self) -> int:
        return list(SparseType).index(self)

    @staticmethod
    def from_int(number: int) -> "SparseType":
        if not 0 <= number < len(SparseType):
            raise ArgumentError(f"no SparseType has the number {number}")
        return list(SparseType)[number]

    def as_dtype(self) -> torch.dtype:
        return _DTYPES.get(self, torch.uint8)

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        found = {theirs: ours for ours, theirs in _DTYPES.items()}.get(dtype)
        if found is None:
            raise ArgumentError(f"no SparseType has the dtype {dtype}")
        return found

    def bit_rate(self) -> int:
        return {"INT4": 4, "MX4": 4, "INT2": 2}.get(self.name) or 8 * self.as_dtype().itemsize

    def is_float(self) -> bool:
        return "F" in self.name


_DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
    SparseType.INT8: torch.uint8,
    SparseType.INT4: torch.quint4x2,
    SparseType.INT2: torch.quint2x4,
    SparseType.NFP8: torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn,
}


class EmbeddingLocation(IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE


class BoundsCheckMode(IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(Enum):
    LRU = 0
    LFU = 1


class WeightDecayMode(IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CounterWeightDecayMode(IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class LearningRateMode(IntEnum):
    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(IntEnum):
    NO_DECAY = -1
    CTR_DECAY = 0


class StepMode(IntEnum):
    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


@dataclass(frozen=True)
class TailIdThreshold:
    val: float = 0
    is_ratio: bool = False


@dataclass(frozen=True)
class CounterBasedRegularizationDefinition:
    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = LearningRateMode.EQUAL
    grad_sum_decay: GradSumDecay = GradSumDecay.NO_DECAY
    tail_id_threshold: TailIdThreshold = field(default_factory=TailIdThreshold)
    max_counter_update_freq: int = 1000


@dataclass(frozen=True)
class CowClipDefinition:
    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    start_iter: int = 0
    lower_bound: float = 0.0


@dataclass(frozen=True)
class UserEnabledConfigDefinition:
    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclass(frozen=True)
class EnsembleModeDefinition:
    step_ema: float = 10000
    step_swap: float = 10000
    step_start: float = 0
    step_ema_coef: float = 0.6
    step_mode: StepMode = StepMode.USE_ITER


@dataclass(frozen=True)
class EmainplaceModeDefinition:
    step_ema: float = 10
    step_start: float = 0
    step_ema_coef: float = 0.6


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 2**20
