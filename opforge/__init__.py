"""A kernel compiler: table-batched embeddings and FP8 GEMM from short specs.

The names exported here are the whole public API; every submodule but `testing` is private.
"""

from opforge import testing
from opforge._version import __version__
from opforge.api.embedding import EmbeddingOp, Table
from opforge.api.fp8 import convert_fp8
from opforge.api.gemm import GemmOp
from opforge.api.interface import ArrayType
from opforge.api.quantizer import QuantizerOp
from opforge.api.reference import ReferenceStep
from opforge.api.spec import Spec, load, loads
from opforge.api.table_group import SparseGradient, TableGroup
from opforge.bundle.model import build_kernels
from opforge.dsl.loader import standard_specs
from opforge.errors import (
    ArgumentError,
    BatchError,
    BundleError,
    CheckpointError,
    CompileError,
    DeviceError,
    Diagnostic,
    MissingKernelError,
    OpforgeError,
    OpforgeWarning,
    SpecError,
    VariantError,
)
from opforge.inspection.checking import check
from opforge.inspection.editing import edited, write_source
from opforge.inspection.explanation import Explanation, explain
from opforge.inspection.stages import diff, emit
from opforge.inspection.timing import measure
from opforge.runtime.bundles import use_bundle
from opforge.runtime.embedding.cache import CacheStats
from opforge.tune.progress import autotune
from opforge.tune.session import TuningResult

__all__ = [
    "ArgumentError",
    "ArrayType",
    "BatchError",
    "BundleError",
    "CacheStats",
    "CheckpointError",
    "CompileError",
    "DeviceError",
    "Diagnostic",
    "EmbeddingOp",
    "Explanation",
    "GemmOp",
    "MissingKernelError",
    "OpforgeError",
    "OpforgeWarning",
    "QuantizerOp",
    "ReferenceStep",
    "SparseGradient",
    "Spec",
    "SpecError",
    "Table",
    "TableGroup",
    "TuningResult",
    "VariantError",
    "__version__",
    "autotune",
    "build_kernels",
    "check",
    "convert_fp8",
    "diff",
    "edited",
    "emit",
    "explain",
    "load",
    "loads",
    "measure",
    "standard_specs",
    "testing",
    "use_bundle",
    "write_source",
]
