"""A program's launches at given sizes, in numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

from opforge.lowering.program import Launch, Program
from opforge.runtime.expressions import evaluate, inputs_of, values_of
from opforge.runtime.program_json import Json


def launches(program: Program, inputs: Mapping[str, Any]) -> Iterator[tuple[Launch, Json]]:
    """Each one's grid and the values of its integer fields. Addresses need not be given."""
    unknown = inputs_of(program) | {name for name, _ in program.scratch}
    known = values_of(program, dict.fromkeys(unknown, 0) | {"tensor_map": _described, **inputs})
    for step in program.steps:
        if isinstance(step, Launch) and evaluate(step.when or "True", known):
            fields = zip(program.kernel(step).arguments.fields, step.arguments, strict=True)
            values = {
                field.name: _plain(evaluate(text, known))
                for field, text in fields
                if not field.type.endswith("*") and field.type != "float"
            }
            grid = [evaluate(text, known) for text in (*step.grid, "1", "1")[:3]]
            yield step, {"grid": grid, "values": values}


def _described(
    _: int, size: int, rows: int, columns: int, pitch: int, high: int, wide: int, fetch: int
) -> Json:
    shape, box = [rows, columns], [high, wide]
    return {"element_bytes": size, "shape": shape, "pitch": pitch, "box": box, "fetch": fetch}


def _plain(value: Any) -> Any:
    return value if isinstance(value, dict) else int(value)
