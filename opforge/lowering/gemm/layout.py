"""What an architecture's main loop gives the planner, the shared epilogue and the program."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.dsl.reference import evaluate
from opforge.lowering.gemm.held import Held
from opforge.lowering.gemm.passes import TILE_K, TilePass
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.program import Builder, Expression
from opforge.lowering.records import Field
from opforge.lowering.spelling import Spelling, widened
from opforge.lowering.targets import Target

Allowed = Mapping[str, tuple[int, ...]]
Arguments = dict[str, Expression]

_PLAIN = {knob: values[0] for knob, values in KNOBS["gemm"].items()}


@dataclass(frozen=True)
class Tiling:
    """One point of a schedule. The fields of a subclass are an architecture's knobs."""

    tile_m: int
    tile_n: int
    stages: int

    @property
    def axes(self) -> tuple[str, str]:
        """The indices along the fragment layout's rows and columns."""
        return "m", "n"

    @property
    def knobs(self) -> dict[str, int]:
        """As a schedule sees them. One that the architecture lacks has its first value."""
        return _PLAIN | vars(self)

    def within(self, allowed: Allowed) -> bool:
        """Whether a schedule allows it, with some number of stages."""
        return all(x in allowed[knob] for knob, x in self.knobs.items() if knob != "stages")


@dataclass(frozen=True)
class FragmentLayout:
    """Which lane holds which sum. Four share each row of a slab. Texts are C++, of `s` and `i`."""

    lane_rows: int  # That a lane has in one slab.
    row: str  # Which of those.
    slab_row: str  # The same, counted over all slabs.
    strides: tuple[int, ...]  # Between the lanes of a row.
    leads_block: str  # True once for each row of a fused block.
    chunk: int  # Elements that are stored together.
    sharers: int  # Threads that share the inputs along their columns.
    block_waves: int = 1  # That each hold a part of a fused block.
    # A call that joins those waves' {totals} of a {reduction} at once. Without one, the kernel
    # has a `join_waves` for each total.
    join_all: str = ""
    transposed: bool = False  # A fused block runs down the rows, and `row` tells a lane's columns.


@dataclass(frozen=True)
class Operand:
    """A matrix as one stage of the pipeline holds it."""

    tensor: ir.Tensor
    name: str
    axis: str
    rows: int
    offset: int  # In bytes.
    sharers: int  # The blocks of a cluster that each load a part for all.

    @property
    def matrix_rows(self) -> str:
        """In C++, from one matrix of a stack to the next."""
        return f"p.{self.name}rows" if self.tensor.strided else f"p.{self.axis}"


class Grid(NamedTuple):
    blocks: str
    arguments: Arguments
    partials: str = ""  # The bytes of scratch for split-K partials.


def block_along(tensor: ir.Tensor, axis: str) -> int | None:
    return next((index.block for index in tensor.indices if index.name == axis), None)


@dataclass(frozen=True)
class Layout(ABC):
    """A tile pass on one architecture, under one tiling. Each architecture is a subclass."""

    work: TilePass
    tiling: Tiling
    aligned: bool  # Whether the rows of the [m, n] tensors start at multiples of 16 bytes.
    room: int  # The shared memory that it may use.

    instruction: ClassVar[str]
    template: ClassVar[str]
    gigahertz: ClassVar[float] = 1.65  # Of `cycles`. This is the best fit to an H100 under load.
    most_k: ClassVar[int | None] = None
    vector_inputs: ClassVar[bool] = False  # Whether `aligned` speaks of inputs too.
    overlaps: ClassVar[bool] = False  # As `Kernel.overlaps`.
    static_smem: ClassVar[bool] = False
    # Whether it has a warp to spare, to zero the rows of no group. If not, further blocks do.
    spare_warp: ClassVar[bool] = False
    # Whether a reduction has a second loop, without masks, for tiles that lie within n.
    unmasked_interior: ClassVar[bool] = False

    # For the planner.

    @classmethod
    @abstractmethod
    def runs_on(cls, target: Target) -> bool: ...

    @classmethod
    @abstractmethod
    def candidates(
        cls, work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
    ) -> Iterator["Layout"]:
        """The legal layouts that are worth a look."""

    @abstractmethod
    def cycles(self, sizes: Sizes, target: Target) -> float:
        """The predicted time."""

    @property
    @abstractmethod
    def smem(self) -> int: ...

    def knob_values(self, smem_limit: int) -> dict[str, int]:
        """All that a schedule's rules can read."""
        return self.tiling.knobs | {"smem": self.smem, "smem_limit": smem_limit}

    def meets(self, schedule: ir.Schedule, smem_limit: int) -> bool:
        values = self.knob_values(smem_limit)
        return self.smem <= smem_limit and all(
            evaluate(constraint.condition, values) for constraint in schedule.constraints
        )

    def portable(self) -> "Layout":
        """The same tile on a kernel that the emulator runs."""
        return self

    @property
    def spanning(self) -> bool:
        """Whether a fused block lies across several tiles, which no portable kernel can do."""
        return False

    @property
    def choices(self) -> tuple["Layout", ...]:
        """Itself, and narrower ones that its kernel may pick once it has read the groups' sizes."""
        return (self,)

    @property
    def suffix(self) -> str:
        """Of the arguments that a narrower one has to itself."""
        return ""

    # The loop along k.

    @property
    def precise(self) -> bool:
        return self.work.promoted

    @property
    def step_k(self) -> int:
        """How much of k a tile takes in one step."""
        return TILE_K

    def steps(self, k: int) -> int:
        """Fast sums start by multiplying, so with no k they take zeros."""
        return max(-(-k // self.step_k), int(not self.precise))

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """How many tiles are visited as one, along m and along n."""
        return 1, 1

    @property
    def sharers(self) -> tuple[int, int]:
        """How many blocks each load a part of the left operand for all, and of the right."""
        return 1, 1

    @property
    def gathered(self) -> tuple[ir.Tensor, ...]:
        """The gathered rows that it reads where they lie. An earlier kernel copies the others."""
        return ()

    @property
    @abstractmethod
    def weights_first(self) -> bool:
        """Whether the right operand is the instruction's first."""

    def stage_rows(self, rows: int) -> int:
        return rows

    @cached_property
    def stage_bytes(self) -> int:
        work, tiling = self.work, self.tiling
        left, right = self.stage_rows(tiling.tile_m), self.stage_rows(tiling.tile_n)
        return work.row_bytes * (len(work.lefts) * left + len(work.rights) * right)

    def operands(self, spelling: Spelling) -> list[Operand]:
        work, tiling, found, offset = self.work, self.tiling, [], 0
        sides = (work.lefts, "m", tiling.tile_m), (work.rights, "n", tiling.tile_n)
        for (tensors, axis, rows), sharers in zip(sides, self.sharers, strict=True):
            for tensor in tensors:
                found.append(Operand(tensor, spelling[tensor.name], axis, rows, offset, sharers))
                offset += self.stage_rows(rows) * work.row_bytes
        return found

    @abstractmethod
    def scale_counts(self, tensor: ir.Tensor) -> tuple[int, int]:
        """How many values of a block scale a thread holds, along rows and along columns."""

    def scale_column(self, tensor: ir.Tensor) -> str:
        """Which of those along columns belongs to element `i`."""
        count = self.scale_counts(tensor)[1]
        return f"i / (HELD / {count})" if count > 1 else "0"

    @cached_property
    def scale_registers(self) -> int:
        return sum(rows * columns for rows, columns in map(self.scale_counts, self.work.scales))

    # For the epilogue.

    @property
    @abstractmethod
    def fragments(self) -> FragmentLayout: ...

    @abstractmethod
    def partner(self, distance: int) -> tuple[int, int] | None:
        """If a wave holds the column n xor `distance`: what to xor `i` with, and the lane."""

    @property
    def held(self) -> tuple[Held, ...]:
        """The matrices that wait in registers during the products."""
        return ()

    @property
    def staged_outputs(self) -> tuple[ir.Tensor, ...]:
        """Those that the epilogue hands to the kernel in chunks, and does not store itself."""
        return ()

    @property
    def predicated(self) -> bool:
        """Whether the kernel has an `of_put_if`, to store the others without a branch."""
        return False

    @cached_property
    def column_inputs(self) -> tuple[ir.Tensor, ...]:
        """Those that vary only along the columns, which go through shared memory."""
        axis = self.tiling.axes[1]
        return tuple(t for t in self.work.reads if [i.name for i in t.indices] == [axis])

    @cached_property
    def row_inputs(self) -> tuple[ir.Tensor, ...]:
        """Those that do not vary along the columns, which stay in registers."""
        return tuple(t for t in self.work.reads if not block_along(t, self.tiling.axes[1]))

    def read(self, tensor: ir.Tensor, spelling: Spelling) -> str:
        """An input's value for element `i` of slab `s`, in C++."""
        name = spelling[tensor.name]
        if tensor in self.column_inputs:
            return widened(tensor, f"columns.{name}[column_of(i)]")
        if tensor in self.row_inputs:
            return widened(tensor, f"edges.{name}[{self.fragments.slab_row}]")
        return widened(tensor, f"*({spelling.address(tensor, clamp=True)})")

    @property
    def equations(self) -> tuple[ir.Equation, ...]:
        """The epilogue's, with any intrinsics of the architecture put in."""
        return self.work.equations

    # For the launch.

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    def band_rows(self) -> int:
        """Makes the tiles that run together cover about a square."""
        return 2048

    @abstractmethod
    def fields(self, spelling: Spelling, common: list[Field]) -> list[Field]:
        """The kernel's arguments, given those that every kernel has."""

    @abstractmethod
    def grid(
        self, build: Builder, spelling: Spelling, target: Target, tiles: str, common: Arguments
    ) -> Grid:
        """For so many `tiles`, and with the values of its own fields."""
