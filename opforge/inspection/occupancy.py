"""How many blocks of a kernel one processor (an SM, or a compute unit) holds at a time."""

from opforge.lowering.targets import Target

_SCHEDULERS = 4  # Each has a quarter of the registers.
_LANE_REGISTERS = 512  # Of a scheduler, on both vendors' chips.
_MOST_SCALARS = 100  # A wave with more costs an AMD scheduler one of its eight.


def resident_blocks(
    target: Target, threads: int, registers: int, scalars: int, shared_bytes: int
) -> tuple[int, str]:
    """The count, and the resource that limits it."""
    waves = -(-threads // target.wave)
    if target.cdna:
        shared = _rounded(shared_bytes, 1280 if target.cdna >= 4 else 512)
    elif target.has_ampere:
        shared = _rounded(shared_bytes + 1024, 128)  # CUDA keeps 1 KiB of each block's.
    else:
        shared = _rounded(shared_bytes, 256)
    limits = {
        "waves": target.resident_waves // waves,
        "blocks": target.resident_blocks * (2 if target.cdna and waves == 1 else 1),
        "registers": _LANE_REGISTERS // _rounded(max(registers, 1), 8) * _SCHEDULERS // waves,
    }
    if shared:
        limits["shared memory"] = target.processor_smem // shared
    if scalars > _MOST_SCALARS:
        limits["scalar registers"] = (target.resident_waves - _SCHEDULERS) // waves
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit


def _rounded(count: int, unit: int) -> int:
    return count + -count % unit
