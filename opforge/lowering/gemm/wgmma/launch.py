"""The wgmma kernel's launch: its arguments, its tensor maps and its grid."""

from typing import TYPE_CHECKING

from opforge.lowering.gemm.last_wave import LastWave
from opforge.lowering.gemm.layout import Arguments, Grid
from opforge.lowering.integers import times
from opforge.lowering.program import Builder, elements
from opforge.lowering.records import Field
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import Target

if TYPE_CHECKING:
    from opforge.lowering.gemm.wgmma.layout import WgmmaLayout


def fields(layout: "WgmmaLayout", spelling: Spelling, common: list[Field]) -> list[Field]:
    kinds = ("map", "endmap") if layout.trimmed else ("map",)
    boxes = [x for x in layout.operands(spelling) if x.tensor not in layout.gathered]
    maps = [operand.name + kind for kind in kinds for operand in boxes]
    weights = [operand.name for operand in boxes if operand.axis == "n"]
    maps += [f"{name}map{each.suffix}" for name in weights for each in layout.narrower]
    outputs = [spelling.field(tensor) for tensor in layout.staged_outputs]
    pieces = ((name, w) for name in outputs for x in layout.choices for w in x.piece_widths)
    maps += dict.fromkeys(f"{name}map{width}" for name, width in pieces)
    fields = [Field("of_tensor_map", name) for name in maps]
    if layout.trimmed:  # TMA stores all of a staged output.
        fields += [field for field in common if field.name not in outputs]
    else:
        note = "Fewer than STAGE_BYTES for a short operand."
        fields += [Field("int", f"stage_bytes{x.suffix}", note) for x in layout.choices]
        fields += common
    if layout.tiling.split_last:
        fields += [Field("int", name) for name in LastWave._fields]
        fields.append(Field("of_u8*", "partials", "Scratch, for each warp of each piece."))
    return fields


def grid(
    layout: "WgmmaLayout",
    build: Builder,
    spelling: Spelling,
    target: Target,
    tiles: str,
    common: Arguments,
) -> Grid:
    tiling, given, partials = layout.tiling, _tensor_maps(layout, spelling, common), ""
    for each in layout.narrower:
        given |= _tensor_maps(each, spelling, common)
    clusters, slots = tiles, "processors" + f" // {tiling.cluster}" * (tiling.cluster > 1)
    if tiling.split_last:
        wave = f"last_wave({tiles}, {slots}, {common['steps']}, {tiling.split_k})"
        last = build.let("last", wave)
        given |= {name: f"{last}[{at}]" for at, name in enumerate(LastWave._fields)}
        piece = tiling.cluster * (layout.sums_bytes + 128 * tiling.waves)  # With a flag's line.
        clusters, partials = slots, f"{given['shared']} * {given['pieces']} * {piece}"
    elif layout.persistent:
        clusters = f"min({tiles}, {slots})"
    return Grid(str(times(clusters, tiling.cluster)), given, partials)


def _tensor_maps(layout: "WgmmaLayout", spelling: Spelling, tensors: Arguments) -> Arguments:
    """TMA sees a stack of matrices as one, and an operand as bytes."""
    given, stage, row_bytes = Arguments(), [], layout.work.row_bytes
    for operand in (x for x in layout.operands(spelling) if x.tensor not in layout.gathered):
        # Filling rows past the end is slow, and they reach no output.
        rows, part = elements(operand.tensor.axes[:-1]), operand.rows // operand.sharers
        pitch = tensors.get(f"{operand.name}pitch", "pitch")
        if operand.tensor.strided and operand.tensor.stacked:
            rows = f"(g - 1) * {tensors[f'{operand.name}rows']} + {operand.axis}"
        heights: Arguments = {"map": part}
        if layout.trimmed:
            heights["endmap"] = f"{operand.axis} % {part} or {part}"
        elif operand.sharers == 1:
            heights["map"] = f"min({part}, {operand.axis})"
        # A streaming kernel itself asks for 256 bytes of each row.
        fetch = 128 if layout.tiling.streaming and operand.axis == "n" else 256
        for kind, high in heights.items():
            described = f"1, {rows}, pitch, {pitch}, {high}, {row_bytes}, {fetch}"
            name = operand.name + kind + layout.suffix * (operand.axis == "n")
            given[name] = f"tensor_map({tensors[operand.name]}, {described})"
        stage.append(f"{heights['map']} * {operand.sharers * row_bytes}")
    for tensor in layout.staged_outputs:
        field, size = spelling.field(tensor), tensor.dtype.size
        for width in layout.piece_widths:
            pitch = times(spelling.row_stride(tensor), size)
            described = f"{size}, {elements(tensor.axes[:-1])}, n, {pitch}, 16, {width}, 256"
            given[f"{field}map{width}"] = f"tensor_map({tensors[field]}, {described})"
    return given | {f"stage_bytes{layout.suffix}": " + ".join(stage)}
