"""Runs a page's examples in order, in the current folder: `python -m tests.docs.page PAGE [--gpu]`.

docs/architecture.md lists the words that may follow a block's language.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

import opforge

WORDS = {"gpu", "sketch", "run", "fails", "output"}


class Block(NamedTuple):
    language: str
    words: set
    file: str | None
    line: int
    text: str

    @property
    def runs(self):
        return "run" in self.words or (self.language == "python" and "sketch" not in self.words)


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks_of(page):
    for token in tokens_of(page):
        if token.type == "fence":
            language, *words = token.info.split() or [""]
            file = next((word[5:] for word in words if word.startswith("file=")), None)
            words = set(words) - {f"file={file}"}
            assert words <= WORDS, f"{page}:{token.map[0] + 1}: unknown words {words - WORDS}"
            yield Block(language, words, file, token.map[0] + 1, token.content)


def compiled(page, block):
    """Padded, so that a traceback gives the page's own line."""
    return compile("\n" * block.line + block.text, str(page), "exec")


def run(page, gpu):
    names, printed = {"__name__": "__main__"}, ""
    for block in blocks_of(page):
        where = f"{page}:{block.line}"
        if block.file:
            Path(block.file).write_text(block.text)
        elif "gpu" in block.words and not gpu:
            continue
        elif block.language == "op":
            spec = opforge.loads(block.text, emulate=True)
            assert all(spec.op(name).source() for name in spec.ops), where
        elif block.runs and block.language == "python":
            exec(compiled(page, block), names)
        elif block.runs:
            command = ["bash", "-euo", "pipefail", "-c", block.text]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            printed = done.stdout.decode()
            assert bool(done.returncode) == ("fails" in block.words), f"{where}\n{printed}"
        elif "output" in block.words:
            for part in block.text.replace("...", "\n").splitlines():
                assert part.strip() in printed, f"{where}: {part!r} is not in\n{printed}"


if __name__ == "__main__":
    run(Path(sys.argv[1]), "--gpu" in sys.argv)
