"""One point of a GEMM's schedule on NVIDIA, and which points can be built."""

from dataclasses import dataclass

from opforge.lowering.gemm.passes import TilePass

TILE_K = 128


@dataclass(frozen=True)
class Tiling:
    """The fields are knobs of `knobs.KNOBS["gemm"]`."""

    tile_m: int
    tile_n: int
    stages: int = 2
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    pingpong: int = 0
    stagger: int = 0
    split_last: int = 0
    prefetch: int = 0
    streaming: int = 0

    @property
    def swapped(self) -> bool:
        """Tensor cores take rows by 64 and columns by 8, so a short tile is computed transposed."""
        return self.tile_m < 64

    @property
    def axes(self) -> tuple[str, str]:
        """The indices along the tensor cores' rows and columns."""
        return ("n", "m") if self.swapped else ("m", "n")

    @property
    def rows(self) -> int:
        return self.tile_n if self.swapped else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swapped else self.tile_n

    @property
    def team(self) -> int:
        """How many groups of 128 threads share a tile."""
        return 1 if self.pingpong or self.rows == 64 else 2

    @property
    def waves(self) -> int:
        return 4 * self.team

    @property
    def groups(self) -> int:
        return 2 if self.pingpong else self.team

    @property
    def slabs(self) -> int:
        """How many times 64 rows each group holds."""
        return self.rows // 64 // self.team

    @property
    def cluster_k(self) -> int:
        """How many blocks of a cluster split each tile's k."""
        return 1 if self.split_last else self.split_k

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def buildable(self) -> bool:
        paired = self.team == 2 and not self.swapped
        return (
            self.rows in (64, 128, 256)
            and not (self.cluster_k > 1 and self.cluster > self.cluster_k)
            and not (self.pingpong and (self.split_k > 1 or self.rows == 256))
            and not (self.stagger and (not paired or self.cluster_k > 1))
            and not (self.split_last and (not paired or self.split_k != 4))
            and not (self.streaming and (self.tile_m > 64 or self.cluster_m > 1 or self.pingpong))
        )

    def spans(self, work: TilePass) -> bool:
        """Whether its fused block is wider than one tile."""
        return (work.fused_block or 0) > self.tile_n

    def suits(self, work: TilePass) -> bool:
        block = work.fused_block
        if (
            (self.stagger and work.promoted)
            or (self.split_last and (work.stacked or work.scales))
            or (self.prefetch and work.group_sizes)
        ):
            return False
        alone = self.slabs == 1 and not self.pingpong  # One team joins totals, once for a tile.
        if self.spans(work):
            plain = bool(self.streaming) if self.swapped else not (self.stagger or self.split_last)
            return block == self.tile_n * self.cluster_n and alone and plain
        if self.cluster_m * self.cluster_n > 2:
            return False
        return not block or (
            self.tile_n == block and alone if self.swapped else not self.tile_n % block
        )
