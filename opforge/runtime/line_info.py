"""`#line` directives, by which a binary's line table names the spec's own file and lines.

Other lines name a copy of the generated source, which is saved in the kernel cache, or else the
file that the user has edited.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from opforge.lowering.marks import spec_lines, spec_path
from opforge.lowering.source import UNSPELLABLE, Edited, Source
from opforge.runtime import cache


class Located:
    """A source, and the files that its lines belong to."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._folder = f"sources/{hashlib.sha256(source.text.encode()).hexdigest()[:16]}"
        self._generated = f"{self._folder}/{source.name}{source.target.source_suffix}"

    @cached_property
    def paths(self) -> dict[str, str]:
        """For each spec, its absolute path; if it has no usable one, its place in the cache."""
        paths = {}
        for at, file in enumerate(dict.fromkeys(o.file for _, o in self._source.origins)):
            path = spec_path(file).as_posix()
            if UNSPELLABLE.search(path) or not os.path.isfile(path):
                stem = re.sub(r"[^\w.-]", "_", Path(path).stem, flags=re.ASCII)[:60]
                path = f"{self._folder}/{at}/{stem}.op"
            paths[file] = path
        return paths

    def files(self, root: Path) -> list[str]:
        """As the line table names them: the generated one, then the specs. `root` is the cache."""
        own = self._source.path if isinstance(self._source, Edited) else self._generated
        paths = (own, *self.paths.values())
        return [UNSPELLABLE.sub("_", (root / path).as_posix()) for path in paths]

    def text(self, root: Path = Path(), stride: int = 0) -> str:
        """With no `root`, it is the same wherever the cache is. `stride` is for `line_table`."""
        files, lines = self.files(root), self._source.text.split("\n")
        places = {file: at for at, file in enumerate(self.paths, 1)}
        for number, origin in self._source.origins:
            if not lines[number - 1].lstrip().startswith("//"):
                at = places[origin.file]
                lines[number - 1] = (
                    f'#line {at * stride + origin.line} "{files[at]}"\n{lines[number - 1]}\n'
                    f'#line {number + 1} "{files[0]}"'
                )
        return f'#line 1 "{files[0]}"\n' + "\n".join(lines)

    def saved(self, stride: int = 0) -> str:
        """The text to compile, once the files that it names in the cache are there."""
        root, copies = cache.directory(), {self._generated: self._source.text}
        for file, path in self.paths.items():
            if path.startswith(self._folder):
                cited = [origin for _, origin in self._source.origins]
                copies[path] = "\n".join([*spec_lines(file, None, cited), ""])
        with suppress(OSError):  # A read-only cache is reported when the binary is stored.
            for path, text in copies.items():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_text(text, "utf-8", "replace")
        return self.text(root, stride)
