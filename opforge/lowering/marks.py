"""Which line of a spec a line of generated code came from.

A mark travels with a piece of C++ through planners and templates. Rendering takes the marks out
again, so they never change the source.
"""

import json
import re
from typing import NamedTuple

from opforge.dsl import ir

_MARK = re.compile("\x01(.*?)\x02")


class Origin(NamedTuple):
    """A spec's line. `file` is as the user gave it."""

    file: str
    line: int
    text: str


def mark(loc: ir.Loc) -> str:
    """Put anywhere in a line of C++, it says that the line came from `loc`."""
    return f"\x01{json.dumps([loc.file, loc.line, loc.text[:1000]])}\x02" if loc.line else ""


def unmark(text: str) -> tuple[str, tuple[tuple[int, Origin], ...]]:
    """The plain text, and the first mark of each line that had one. Lines count from 1."""
    origins = tuple(
        (number, Origin(*json.loads(found[1])))
        for number, line in enumerate(text.split("\n"), 1)
        if (found := _MARK.search(line))
    )
    return _MARK.sub("", text), origins
