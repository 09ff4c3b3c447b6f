"""Each family of kernels against the reference, on the device at hand, as a report to paste."""

import io
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from opforge._version import __version__
from opforge.api.embedding import EmbeddingOp, Table
from opforge.api.fp8 import convert_fp8
from opforge.api.gemm import GemmOp
from opforge.api.parameters import placeholders
from opforge.api.spec import Spec
from opforge.api.tuned import Tuned
from opforge.dsl.loader import load_module
from opforge.inspection.doctor import empty_cache
from opforge.lowering.gemm.sizes import Sizes
from opforge.runtime.choose import choose_device
from opforge.runtime.device import Device
from opforge.runtime.views import view_of
from opforge.verify import embedding, tensors
from opforge.verify.compare import Comparison

_RUNS = 3  # Steps of training, or calls: a race need not show the first time.
_PACKAGES = ".*cupy.*|.*nvrtc.*|ziglang|numpy|torch"
_LARGE, _DECODE = Sizes(8192, 8192, 8192), Sizes(16, 1280, 8192)
_MATRICES = {"m": 530, "n": 528, "k": 1168}  # Several tiles of any size, with ragged edges.


class _Skipped(Exception):
    """The device has no such kernel."""


def _op(device: Device, spec: str, variant: Mapping[str, object]) -> Any:
    target = device.target.name
    return Spec(load_module(spec), target, device.gpu is None, Tuned()).op(**variant)


@dataclass(frozen=True)
class Training:
    spec: str
    variant: Mapping[str, object] = field(default_factory=dict)
    # The table of 7 rows has runs of equal ids that cross tiles.
    shapes: tuple[tuple[int, int], ...] = ((70_000, 16), (7, 20), (3000, 128))
    batch: int = 256
    bag: int = 10
    placement: str = "device"
    parameters: Mapping[str, float] = field(default_factory=dict)

    def __call__(self, device: Device) -> Iterator[Comparison]:
        op: EmbeddingOp = _op(device, self.spec, self.variant)
        tables = [Table(*shape, init=1.0, placement=self.placement) for shape in self.shapes]
        cache = 2**17 if self.placement == "cached" else None  # Small, so that rows are evicted.
        parameters = {**self.parameters, **placeholders(op._ir, self.parameters)}
        group = op.tables(tables, cache_bytes=cache, parameters=parameters)
        checker, rng = embedding.Checker(group), np.random.default_rng(0)
        for _ in range(_RUNS):
            step = embedding.random_step(group, self.shapes, self.batch, self.bag, rng)
            yield from checker.step(*step)


@dataclass(frozen=True)
class Calls:
    spec: str
    variant: Mapping[str, object] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    scheduled_for: Sizes | None = None  # Sizes that the reference would take too long for.

    def __call__(self, device: Device) -> Iterator[Comparison]:
        op = _op(device, self.spec, self.variant)
        if isinstance(op, GemmOp) and device.target.gemm_obstacle:
            raise _Skipped(device.target.gemm_obstacle)
        if self.scheduled_for:
            op = op.with_schedule(**asdict(op._planner.plan(self.scheduled_for).layouts[0].tiling))
        check = tensors.checker(op._ir, None, placeholders(op._ir), 0, self.sizes)
        for _ in range(_RUNS):
            yield from check(op)


def _conversion(device: Device) -> Iterator[Comparison]:
    if device.gpu is None:
        raise _Skipped("host arrays are converted with no kernel")
    codes = np.arange(4099).astype(np.uint8)
    with device.on():
        got, _ = convert_fp8(device.upload(codes).owner, "e4m3", "e4m3fnuz")
        found = device.download(view_of("the result", got)).view(np.uint8)
    want = convert_fp8(codes, "e4m3", "e4m3fnuz")[0].view(np.uint8)
    yield Comparison("codes", codes.size, int((found != want).sum()), 0.0)


CASES: dict[str, Callable[[Device], Iterator[Comparison]]] = {
    "quantizer, rows": Calls("std.quantize_row"),
    "quantizer, long rows": Calls("std.quantize_row", sizes={"m": 9, "n": 70_001}),
    "quantizer, tensor": Calls("std.quantize_tensor", {"q_format": "e5m2"}),
    "quantizer, 1x128": Calls("std.quantize_1x128"),
    "quantizer, 128x128": Calls("std.quantize_128x128"),
    "conversion to FNUZ": _conversion,
    "row-wise Adagrad, f16": Training("std.rowwise_adagrad", {"wt": "f16"}),
    "Adam, unpooled": Training("std.adam", {"pooling": "none"}, ((3000, 64), (7, 64))),
    "LAMB, FP8, wide rows": Training(
        "std.lamb", {"wt": "fp8", "weighted": True}, ((300, 2048),), batch=64
    ),
    "table-wide values, long bags": Training(
        "std.rowwise_adagrad_counter",
        {"wt": "bf16", "tail": "ratio", "lr_mode": "tail_increase"},
        ((3000, 64),),
        batch=8,
        bag=600,
        parameters={"max_count_period": 2},
    ),
    "sparse gradients": Training("std.tables", shapes=((3000, 64), (7, 64))),
    "cached host tables": Training("std.sgd", shapes=((3000, 64),), batch=64, placement="cached"),
    "GEMM, large tiles": Calls("std.gemm", {"biased": True}, _MATRICES, _LARGE),
    "GEMM, fast accumulation": Calls("std.gemm", {"accumulation": "fast"}, _MATRICES, _LARGE),
    "GEMM, few rows": Calls(
        "std.gemm", sizes={"m": 13, "n": 528, "k": 8208}, scheduled_for=_DECODE
    ),
    "GEMM, odd sizes": Calls("std.gemm_tensor", {"a_format": "e5m2"}, {"n": 101, "k": 333}),
    "GEMM, block scales": Calls("std.gemm_block", {}, _MATRICES, _LARGE),
    "GEMM, batched": Calls("std.gemm_batched"),
    "GEMM, grouped": Calls("std.gemm_grouped_block"),
    "GEMM, fused SwiGLU": Calls("std.swiglu", {}, _MATRICES, _LARGE),
}


class Outcome(NamedTuple):
    state: str  # ok, skipped or FAILED.
    detail: str


def check_up(write: Callable[[str], object], target: str | None, emulate: bool) -> bool:
    """Whether all is well. A case is named before it runs: a GPU's fault may end the process."""
    with empty_cache():
        with redirect_stderr(io.StringIO()):  # It would advise this very check.
            device = choose_device(target, emulate)
        write("".join(f"{line}\n" for line in ("```text", *_setting(device), "")))
        states = []
        for name, case in CASES.items():
            write(f"{name:<30}")
            state, detail = _outcome(case, device)
            write(f"{state:<9}{detail}\n")
            states.append(state)
    counts = (f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    write(f"\n{', '.join(counts)}\n```\n")
    return "FAILED" not in states


def _setting(device: Device) -> Iterator[str]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    target, versions = device.target, device.versions()
    arch = f"{target.successor} as " * bool(target.successor) + target.name
    yield f"opforge {__version__}, {python}"
    yield f"{device.name} ({arch}), {device.processors} processors"
    yield f"driver {versions['driver']}, compiler {versions['compiler']}"
    found = (each for each in metadata.distributions() if re.fullmatch(_PACKAGES, each.name or ""))
    yield ", ".join(sorted({f"{each.name} {each.version}" for each in found}))


def _outcome(case: Callable[[Device], Iterator[Comparison]], device: Device) -> Outcome:
    start = time.perf_counter()
    try:
        results = list(case(device))
    except _Skipped as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:  # A driver or a compiler can raise anything.
        said = str(error).strip().splitlines()[:12]
        return Outcome("FAILED", "\n    ".join([type(error).__name__, *said]))
    if wrong := next((result for result in results if not result.ok), None):
        count = f"{wrong.wrong:,} of {wrong.size:,} values"
        return Outcome("FAILED", f"{wrong.name} is wrong in {count}, by up to {wrong.error:.1e}")
    values = sum(result.size for result in results)
    return Outcome("ok", f"{values:,} values in {time.perf_counter() - start:.1f} s")
