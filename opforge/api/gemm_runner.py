"""What a GEMM keeps between calls: its plans, kernels, prepared launches and scratch memory."""

import warnings
from collections.abc import Mapping
from functools import lru_cache

from opforge.api.gemm_bundled import bundled_plan
from opforge.api.gemm_launch import Launch, Loaded
from opforge.api.scratch import Scratch
from opforge.api.tuned import Tuned, spell
from opforge.dsl import ir
from opforge.errors import OpforgeWarning
from opforge.lowering.gemm.passes import M, N
from opforge.lowering.gemm.plan import Plan, aligned_rows, plan
from opforge.lowering.gemm.sizes import Sizes, size_class
from opforge.runtime.device import Device

_BUNDLED = "the kernel is that of a bundle from another release"


class Runner:
    """`portable` runs the mma.sync kernel, in place of the wgmma kernel, which no emulator runs."""

    def __init__(
        self,
        op: ir.Gemm,
        device: Device,
        portable: bool,
        tuned: Tuned | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        self._op, self._device, self._portable = op, device, portable
        self._operands = tuple({name for p in op.products for name in (p.left, p.right)})
        in_vectors = op.inputs + op.outputs if device.target.mfma_k else op.outputs
        self._matrices = [tensor for tensor in in_vectors if tensor.indices == (M, N)]
        self._tuned = tuned or Tuned()
        self._entries = {
            size_class(op.schedule, Sizes(**entry.shape)): entry
            for entry in reversed(self._tuned.of(op, device))
        }
        self._plan = lru_cache(maxsize=4096)(self._choose)
        self._launch = lru_cache(maxsize=4096)(self._prepare)
        self._loaded: dict[Plan, Loaded] = {}
        self._bundled: set[Sizes] = set()
        self._scratch = scratch or Scratch(device)

    def plan(self, sizes: Sizes, aligned: bool = True) -> Plan:
        aligned = aligned and aligned_rows(self._op, sizes.n)
        return self._plan(size_class(self._op.schedule, sizes), aligned)

    def origin(self, sizes: Sizes) -> str:
        """Of the schedule that `plan` gave for these sizes."""
        sizes = size_class(self._op.schedule, sizes)
        if sizes in self._bundled:
            return _BUNDLED
        if entry := self._entries.get(sizes):
            return self._tuned.describe(entry, self._op, self._device)
        return "there is no tuning entry, so the cost model chose"

    def run(self, sizes: Sizes, arguments: Mapping[str, float], stream: int) -> None:
        """`arguments` holds each tensor's address and each parameter. `stream` is current."""
        ragged = sizes.k % 16 or not sizes.k
        unaligned = frozenset([name for name in self._operands if ragged or arguments[name] % 16])
        aligned = not any([arguments[tensor.name] % 16 for tensor in self._matrices])
        launch = self._launch(sizes, unaligned, aligned)
        if not launch.scratch_bytes:
            return launch(arguments, 0)
        with self._scratch.in_use:
            held = self._scratch.take(launch.scratch_bytes, stream)
            return launch(arguments, held.pointer)

    def _choose(self, sizes: Sizes, aligned: bool) -> Plan:
        op = self._op
        if entry := self._entries.get(sizes):
            op = self._tuned.apply(entry, op, self._device)
        device, portable = self._device, self._portable
        chosen = wanted = plan(op, device.target, sizes, aligned=aligned, portable=portable)
        if device.takes_bundles:
            chosen = bundled_plan(self._op, wanted, device, sizes, aligned, portable)
        if chosen is not wanted:
            self._bundled.add(sizes)
            warnings.warn(
                f"{op.name} at {spell(sizes._asdict())}: {_BUNDLED}. Build it again for the "
                "kernel that this release prefers",
                OpforgeWarning,
                stacklevel=1,
            )
        return chosen

    def _prepare(self, sizes: Sizes, unaligned: frozenset[str], aligned: bool) -> Launch:
        chosen = self.plan(sizes, aligned)
        if (loaded := self._loaded.get(chosen)) is None:
            loaded = self._loaded[chosen] = Loaded(chosen, self._device)
        return Launch(loaded, sizes, unaligned)
