"""The manual's examples run, and its links lead somewhere."""

import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.page import blocks_of, compiled, tokens_of
from tests.needs import need_installed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = r"^\s*(?:import|from) (?:opforge\.)?(torchrec|torch|fbgemm_gpu|transformers)\b"
COMMANDS = {"python": "", "opforge": "-m opforge", "torchrun": "-m torch.distributed.run"}


def runs():
    """Each page with examples, and again each that has some for a GPU."""
    for page in PAGES:
        examples = [block for block in blocks_of(page) if block.runs or block.language == "op"]
        if any("gpu" not in block.words for block in examples):
            yield pytest.param(page, [], id=page.stem)
        if any("gpu" in block.words for block in examples):
            yield pytest.param(page, ["--gpu"], id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


def run_page(page, folder, *flags):
    (folder / "examples").symlink_to(ROOT / "examples")
    (commands := folder / ".bin").mkdir()
    for name, arguments in COMMANDS.items():
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        (commands / name).write_text(script)
        (commands / name).chmod(0o755)
    paths = {"PATH": [commands, os.environ["PATH"]], "PYTHONPATH": [ROOT, *sys.path]}
    return subprocess.run(
        [sys.executable, "-m", "tests.docs.page", page, *flags],
        cwd=folder,
        env=os.environ | {name: os.pathsep.join(map(str, some)) for name, some in paths.items()},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("page", "flags"), list(runs()))
def test_examples_run(page, flags, tmp_path):
    for block in blocks_of(page):
        for package in re.findall(OPTIONAL, block.text, re.M) if block.runs else ():
            need_installed(package)
    done = run_page(page, tmp_path, *flags)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n```python\nassert x == 2\n```", 'page.md", line 5'),
        ("```sh run\nfalse\ntrue\n```", "page.md:1"),
        ("```sh run\necho a b\n```\n```text output\na ... c\n```", "' c' is not in"),
    ],
    ids=["python", "sh", "output"],
)
def test_a_wrong_example_is_caught(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    done = run_page(tmp_path / "page.md", tmp_path)
    assert done.returncode and complaint in done.stderr


def test_python_that_cannot_run_here_at_least_parses():
    for page in PAGES:
        assert all(compiled(page, b) for b in blocks_of(page) if b.language == "python")


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [link for link in links if link and "://" not in link]


def anchors_of(page):
    pairs = itertools.pairwise(tokens_of(page))
    titles = [title.content for start, title in pairs if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def works(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    assert [link for link in links_of(page) if not works(link)] == []
