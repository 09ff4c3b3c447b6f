"""Programs and kernels as a manifest holds them. Reading an unsound one raises."""

import keyword
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from opforge.lowering.program import Copy, Fill, Launch, Program, Step
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, Source
from opforge.runtime.expressions import FUNCTIONS, inputs_of

Json = dict[str, Any]

_STEPS: dict[str, type[Step]] = {"launch": Launch, "fill": Fill, "copy": Copy}


def body_json(program: Program) -> Json:
    """All but its name, note and modules, so that variants share it."""
    kinds = {kind: name for name, kind in _STEPS.items()}
    steps = [
        {"do": kinds[type(step)]}
        | {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(step).items()}
        for step in program.steps
    ]
    return {
        "guards": list(program.guards),
        "values": [list(pair) for pair in program.values],
        "scratch": [list(pair) for pair in program.scratch],
        "steps": steps,
    }


def program_from(body: Json, name: str, note: str, modules: Sequence[Source]) -> Program:
    values, scratch = (tuple((a, b) for a, b in body[part]) for part in ("values", "scratch"))
    steps = tuple(map(_step, body["steps"]))
    program = Program(name, tuple(body["guards"]), values, scratch, steps, tuple(modules), note)
    for word in inputs_of(program) | {name for name, _ in values + scratch}:
        if (
            not word.isidentifier()
            or word[0] == "_"
            or keyword.iskeyword(word)
            or word in FUNCTIONS
        ):
            raise ValueError(f"{word!r:.80} cannot name a value")
    for step in (step for step in steps if isinstance(step, Launch)):
        fields = program.kernel(step).arguments.fields
        if len(step.arguments) != len(fields) or not 1 <= len(step.grid) <= 3:
            raise ValueError(f"a launch does not fit the kernel {program.kernel(step).name}")
    return program


def kernel_json(role: str, kernel: Kernel) -> Json:
    record = kernel.arguments
    fields = [
        {"name": f.name, "type": f.type, "offset": offset, "bytes": size}
        | ({"note": f.note} if f.note else {})
        for f, (offset, size) in zip(record.fields, record.places, strict=True)
    ]
    return {
        "name": kernel.name,
        "role": role,
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        "dependent_launch": kernel.overlaps,
        "arguments": {"struct": record.name, "bytes": record.size, "fields": fields},
    }


def kernel_from(entry: Json) -> tuple[str, Kernel]:
    struct = entry["arguments"]
    fields = tuple(Field(f["type"], f["name"], f.get("note", "")) for f in struct["fields"])
    record = Record(struct["struct"], fields)
    places = [(f["offset"], f["bytes"]) for f in struct["fields"]]
    if (record.places, record.size) != (places, struct["bytes"]):
        raise ValueError(f"the fields of {record.name} are not where their types put them")
    launch = entry["threads"], entry["shared_bytes"], entry["dependent_launch"]
    return entry["role"], Kernel(entry["name"], record, *launch)


def _step(entry: Json) -> Step:
    fields: Json = {name: tuple(v) if isinstance(v, list) else v for name, v in entry.items()}
    return _STEPS[fields.pop("do")](**fields)
