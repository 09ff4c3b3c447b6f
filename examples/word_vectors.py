"""Trains word embeddings on a text file: CBOW with negative sampling.

    python examples/word_vectors.py [TEXT] [--spec FILE.op] [--steps N]

One group pools the words around a position; another looks up the true word and some random ones.
Both are trained by the optimizer of the spec. The loss between them is a few lines of NumPy.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

import opforge

DIM, WINDOW, NEGATIVES, BATCH = 32, 3, 5, 512


def read_words(path: Path | None) -> list[str]:
    """With no path, the language reference that Python's `help` shows."""
    data = path.read_bytes() if path else " ".join(topics.values()).encode()
    text = data.decode(json.detect_encoding(data), "replace")
    return re.findall(r"[^\W\d_]+", text.lower())


def train(tokens: NDArray[np.int64], spec: str, steps: int, lr: float) -> NDArray[np.float32]:
    counts, rng = np.bincount(tokens), np.random.default_rng(0)
    noise = counts**0.75 / np.sum(counts**0.75)
    op = opforge.load(spec).op()
    contexts, targets = (
        op.tables([opforge.Table(len(counts), DIM, init=0.1)], lr=lr, seed=s) for s in (0, 1)
    )
    around = np.delete(np.arange(-WINDOW, WINDOW + 1), WINDOW)
    signs = np.array([1] + [-1] * NEGATIVES, np.float32)
    losses = []
    with Progress() as progress:
        for step in progress.track(range(1, steps + 1), description="training"):
            at = rng.integers(WINDOW, len(tokens) - WINDOW, BATCH)
            nearby = tokens[at[:, None] + around].ravel()
            negatives = rng.choice(len(counts), (BATCH, NEGATIVES), p=noise)
            candidates = np.column_stack([tokens[at], negatives]).ravel()

            context = contexts.forward(nearby, np.arange(0, len(nearby) + 1, len(around)))
            target = targets.forward(candidates, np.arange(len(candidates) + 1))
            target = target.reshape(BATCH, -1, DIM)
            margin = signs * np.einsum("bd,bcd->bc", context, target)
            losses.append(np.logaddexp(0, -margin).sum(axis=1).mean())
            slope = -signs * np.exp(-np.logaddexp(0, margin))
            contexts.backward(np.einsum("bc,bcd->bd", slope, target))
            targets.backward((slope[:, :, None] * context[:, None]).reshape(-1, DIM))

            if step == 1 or step % max(steps // 10, 1) == 0:
                progress.print(f"step {step:5}  loss {np.mean(losses):.3f}")
                losses.clear()
    return np.asarray(contexts.read(0), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains word embeddings on a text file.")
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's own documentation")
    parser.add_argument("--spec", default=str(Path(__file__).with_name("rowwise_adagrad.op")))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=0.1)
    options = parser.parse_args()
    try:
        words = read_words(options.text)
        common = Counter(words).most_common(50_000)
        numbers = {word: number for number, (word, count) in enumerate(common) if count >= 3}
        tokens = np.array([numbers[word] for word in words if word in numbers], np.int64)
        if len(tokens) <= 2 * WINDOW:
            parser.error(f"{options.text} has too few words that occur three times")
        vectors = train(tokens, options.spec, options.steps, options.lr)
    except (OSError, opforge.OpforgeError) as error:
        parser.exit(1, f"{error}\n")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for number in range(len(numbers))[30:200:20]:
        nearest = np.argsort(-vectors @ vectors[number])[1:6]
        print(f"{common[number][0]:>14}: {' '.join(common[other][0] for other in nearest)}")


if __name__ == "__main__":
    main()
