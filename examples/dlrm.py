"""Trains a DLRM-style click model on a Criteo-format file, with FBGEMM's tables and with opforge's.

    python examples/dlrm.py [FILE] [--steps N] [--batch N] [--dim N] [--rows N] [--device cpu]

Each line of FILE, which may be gzipped, has a label, 13 integers and 26 hexadecimal categories,
between tabs; any but the label may be empty. With no FILE, a small one is generated. The two runs
differ only in the module that the tables are imported from. A third takes FTRL from a spec.
"""

import argparse
import gzip
import importlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
OPFORGE = "opforge.compat.fbgemm"
COUNTS, CATEGORIES = 13, 26


class Batch(NamedTuple):
    counts: Tensor
    ids: Tensor
    offsets: Tensor
    clicks: Tensor


def generate(path: Path, lines: int) -> None:
    """Clicks that depend on a few of the categories, and on the first count."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(4, 100_000, CATEGORIES).astype(int)
    values = (rng.zipf(1.2, (lines, CATEGORIES)) - 1) % sizes
    counts = rng.geometric(0.1, (lines, COUNTS)) - 1
    odds = sum(rng.standard_normal(sizes[c])[values[:, c]] for c in range(8))
    clicks = rng.logistic(size=lines) < odds + np.log1p(counts[:, 0]) - 2
    hashed, blank = values * 2654435761 % 2**32, rng.random((lines, COUNTS + CATEGORIES)) < 0.05
    with path.open("w") as file:
        for click, some, kinds, gaps in zip(clicks, counts, hashed, blank, strict=True):
            fields = [*map(str, some), *(f"{kind:08x}" for kind in kinds)]
            kept = ("" if gap else field for field, gap in zip(fields, gaps, strict=True))
            print(int(click), *kept, sep="\t", file=file)


def samples(path: Path, rows: int) -> Iterator[list[int]]:
    """A category is hashed to a row of its table, and is -1 if it is missing."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            label, *fields = line.rstrip("\r\n").split("\t")
            try:
                if label not in ("0", "1") or len(fields) != COUNTS + CATEGORIES:
                    raise ValueError(f"expected 0 or 1, then {COUNTS + CATEGORIES} more fields")
                counts = [max(int(field or 0), 0) for field in fields[:COUNTS]]
                ids = [int(field, 16) % rows if field else -1 for field in fields[COUNTS:]]
            except ValueError as error:
                raise SystemExit(f"{path}, line {number}: {error}") from None
            yield [int(label), *counts, *ids]


def read_batches(path: Path, options: argparse.Namespace) -> list[Batch]:
    try:
        data = torch.tensor([*islice(samples(path, options.rows), options.steps * options.batch)])
    except (OSError, EOFError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not len(data):
        raise SystemExit(f"{path} has no samples")
    batches = []
    for part in data.to(options.device).split(options.batch):
        ids = part[:, 1 + COUNTS :].T.flatten()  # By feature, then by sample.
        offsets = nn.functional.pad((ids >= 0).cumsum(0), (1, 0))  # A missing one is an empty bag.
        counts = part[:, 1 : 1 + COUNTS].float().log1p()
        batches.append(Batch(counts, ids[ids >= 0], offsets, part[:, 0].float()))
    return batches


class DLRM(nn.Module):  # type: ignore[misc]
    def __init__(self, tables: nn.Module, dim: int) -> None:
        super().__init__()
        pairs = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1)
        self.register_buffer("pairs", pairs[0] * (CATEGORIES + 1) + pairs[1])
        self.tables = tables
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 256), nn.ReLU(), nn.Linear(256, dim))
        self.top = nn.Sequential(
            nn.Linear(dim + len(self.pairs), 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, batch: Batch) -> Tensor:
        dense = self.bottom(batch.counts)
        sparse = self.tables(batch.ids, batch.offsets)
        vectors = torch.cat([dense, sparse], 1).view(len(dense), CATEGORIES + 1, -1)
        dots = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, dots], 1)).squeeze(1)


class Run:
    def __init__(self, library: str, options: argparse.Namespace, **optimizer: Any) -> None:
        tbe, on_cpu = importlib.import_module(library), options.device == "cpu"
        location = tbe.EmbeddingLocation.HOST if on_cpu else tbe.EmbeddingLocation.DEVICE
        compute = tbe.ComputeDevice.CPU if on_cpu else tbe.ComputeDevice.CUDA
        adagrad = {"optimizer": tbe.OptimType.EXACT_ROWWISE_ADAGRAD, "eps": 1e-3}
        tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(options.rows, options.dim, location, compute)] * CATEGORIES,
            **optimizer or adagrad | {"learning_rate": 0.05},
        )
        torch.manual_seed(0)
        tables.init_embedding_weights_uniform(-0.05, 0.05)
        self.model = DLRM(tables, options.dim).to(options.device)
        dense = [*self.model.bottom.parameters(), *self.model.top.parameters()]
        self.optimizer = torch.optim.SGD(dense, lr=0.2)

    def step(self, batch: Batch) -> Tensor:
        loss = nn.functional.binary_cross_entropy_with_logits(self.model(batch), batch.clicks)
        self.optimizer.zero_grad()
        loss.backward()  # This also updates the tables.
        self.optimizer.step()
        return loss.detach()

    def train(self, batches: list[Batch], steps: int) -> Tensor:
        return torch.stack([self.step(batch) for batch in islice(cycle(batches), steps)]).cpu()

    def step_ms(self, batches: list[Batch], steps: int = 30) -> float:
        start = time.perf_counter()
        self.train(batches, steps)  # It waits for the GPU.
        return (time.perf_counter() - start) * 1e3 / steps


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path)
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=usual)
    sizes = {"steps": (30, 60), "batch": (64, 2048), "dim": (8, 64), "rows": (251, 200_003)}
    for name, (small, large) in sizes.items():
        parser.add_argument(f"--{name}", type=positive, help=f"{small} on a CPU, {large} on a GPU")
    options = parser.parse_args(arguments)
    for name, defaults in sizes.items():
        setattr(options, name, getattr(options, name) or defaults[options.device == "cuda"])
    if options.dim % 4:
        parser.error("FBGEMM needs a --dim that is a multiple of 4")
    return options


def main(arguments: list[str] | None = None) -> dict[str, Tensor]:
    options = parse(arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder, "clicks.tsv")
        if options.file is None:
            generate(path, options.steps * options.batch)
        batches = read_batches(path, options)
    runs = {"FBGEMM": Run(FBGEMM, options)} if find_spec("fbgemm_gpu") else {}
    runs["opforge"] = Run(OPFORGE, options)
    ftrl = {"optimizer": "std.ftrl", "learning_rate": 1.0, "optimizer_options": {"l1": 1e-4}}
    runs["opforge, FTRL"] = Run(OPFORGE, options, **ftrl)
    curves = {name: run.train(batches, options.steps) for name, run in runs.items()}

    def show(label: str, figures: Any, form: str) -> None:
        print(f"{label:<12}" + "".join(f"{figure:>16{form}}" for figure in figures))

    show("mean loss", curves, "")
    for steps in torch.arange(options.steps).split(-(-options.steps // 6)):
        show(f"to step {steps[-1] + 1}", [curve[steps].mean() for curve in curves.values()], ".6f")
    if options.device == "cuda":
        rounds = [[run.step_ms(batches) for run in runs.values()] for _ in range(5)]
        show("step, ms", map(statistics.median, zip(*rounds, strict=True)), ".3f")
    else:
        print("On a CPU, opforge's kernels are emulated, so the steps are not timed.")
    if "FBGEMM" in curves:
        gap = (curves["FBGEMM"] - curves["opforge"]).abs().max()
        print(f"The first two curves differ by at most {gap:.1e} in any step.")
    else:
        print("FBGEMM is not installed, so it was left out.")
    return curves


if __name__ == "__main__":
    main()
