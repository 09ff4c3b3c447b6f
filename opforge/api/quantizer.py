"""A quantizer op, and its launches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from opforge.api.scratch import Scratch
from opforge.api.tensor_op import TensorOp
from opforge.dsl import ir
from opforge.lowering.quantizer import emit
from opforge.lowering.quantizer.plan import Plan, extents, plan
from opforge.lowering.source import Source
from opforge.lowering.targets import Target
from opforge.runtime.device import Device, Launcher

_BLOCKS_PER_PROCESSOR = 4  # Of a streamed kernel: few enough to be resident together.


@dataclass(frozen=True, repr=False)
class QuantizerOp(TensorOp[ir.Quantizer]):
    """A `quantizer` of a spec. Call it."""

    def _run(self, sizes: Mapping[str, int], arguments: Mapping[str, float], stream: int) -> None:
        self._runner.run(sizes["m"], sizes["n"], arguments, stream)

    def _sources(self, op: ir.Quantizer, target: Target) -> tuple[Source, ...]:
        return (emit.source(plan(op, target)),)

    @cached_property
    def _runner(self) -> "_Runner":
        return _Runner(self._ir, self._device, self._scratch)


@dataclass(frozen=True)
class _Loaded:
    plan: Plan
    launchers: list[Launcher]  # In running order.
    pack: Callable[[Mapping[str, float]], bytes]


class _Runner:
    def __init__(self, op: ir.Quantizer, device: Device, scratch: Scratch) -> None:
        self._device, self._scratch = device, scratch
        self._spelling, self._extents = emit.spelling_of(op), extents(op)
        self._in_vectors = [t.name for t in op.inputs + op.outputs if t.indices[-1:] == (ir.N,)]
        load = cache(self._load)
        self._loaded = lru_cache(maxsize=4096)(
            lambda n, aligned: load(plan(op, device.target, n, aligned))
        )

    def run(self, m: int, n: int, arguments: Mapping[str, float], stream: int) -> None:
        high, wide = self._extents
        regions = (-(-m // high) if high else 1) * (-(-n // wide) if wide else 1)
        if not regions:
            return
        loaded = self._loaded(n, not any([arguments[name] % 16 for name in self._in_vectors]))
        values = {self._spelling[name]: value for name, value in arguments.items()}
        values |= {"m": m, "n": n, "regions": regions}
        chosen = loaded.plan
        if not chosen.streamed:
            loaded.launchers[0]((-(-regions * chosen.team // chosen.threads),), loaded.pack(values))
            return
        elements = min(high or m, m) * (wide or n)
        chunks = -(-elements // (chosen.team * chosen.pieces * chosen.vec))
        parts = max(1, min(chunks, _BLOCKS_PER_PROCESSOR * self._device.processors // regions))
        with self._scratch.in_use:
            partials = self._scratch.take(4 * regions * parts * len(loaded.launchers), stream)
            values |= {"chunks": chunks, "parts": parts, "partials": partials.pointer}
            for launch in loaded.launchers:
                launch((regions * parts,), loaded.pack(values))

    def _load(self, chosen: Plan) -> _Loaded:
        source = emit.source(chosen)
        (launchers,) = self._device.load(source)
        return _Loaded(chosen, list(launchers.values()), source.kernels[0][1].arguments.pack)
