"""Random well-typed optimizers on random shapes, against the reference."""

import random

import pytest

from tests.embedding.helpers import make, ragged, train

# Smooth, and gentle on rounding errors, so that f32 and float64 must agree.
UNARY = ["tanh({})", "abs({})", "-({})", "sqrt(1 + ({})^2)", "exp(-abs({}))", "clamp({}, -1, 2)"]
BINARY = ["({} + {})", "({} - {})", "(tanh({}) * {})", "max({}, {})", "({} / (1 + abs({})))"]


def expression(rng, scalars, vectors, depth):
    """Per element if `vectors` may be used outside a reduction."""
    outside, inside = vectors
    if depth == 0:
        return rng.choice(scalars + 2 * outside)
    parts = [expression(rng, scalars, vectors, rng.randrange(depth)) for _ in range(2)]
    form = rng.randrange(5)
    if form == 0:
        body = expression(rng, scalars, (inside, inside), depth - 1)
        return f"tanh({rng.choice(['sum', 'mean', 'max', 'min'])}(d: {body}) / 16)"
    if form == 1:
        return f"(if (n + step) % 2 == 0 then {parts[0]} else {parts[1]})"
    return rng.choice(UNARY if form == 2 else BINARY).format(*parts)


def random_spec(rng):
    scalars, vectors = ["lr", "0.7", "1 / step", "h", "n / 4"], ["w[d]", "g[d]", "m[d]"]
    lines = [
        f"state m[d]: {rng.choice(['f32', 'bf16', 'f16 round stochastic'])} = 0.25",
        f"state h: {rng.choice(['f32', 'bf16'])} = 1",
        "state n: i32 = 2",
        "n' = n + 1",
    ]
    for name in ("p", "q[d]", "h'", "m'[d]", "r", "s[d]"):
        per_element = name.endswith("]")
        value = expression(rng, scalars, (vectors * per_element, vectors), 3)
        lines.append(f"{name} = {'tanh(g[d])' if per_element else '3'} + tanh({value})")
        (vectors if per_element else scalars).append(name)
    lines.append("w'[d] = w[d] - lr * (s[d] * r + p * q[d])")
    rng.shuffle(lines)
    return "optimizer random(lr) {\n" + "\n".join(lines) + "\n}"


@pytest.mark.parametrize("seed", range(12))
def test_random_optimizer(emulate, seed):
    rng = random.Random(seed)
    pooling = rng.choice(["sum", "mean", "sqrt", "none"])
    variant = {
        "wt": rng.choice(["f32", "f16", "bf16", "fp8"]),
        "output_type": rng.choice(["f32", "f16", "bf16"]),
        "pooling": pooling,
        "weighted": pooling != "none" and rng.random() < 0.5,
        "clip": rng.random() < 0.3,
    }
    unit = rng.choice([1, 2, 8])
    dims = [unit * (2 * rng.randrange(40) + 1) for _ in range(rng.randint(1, 3))]
    shapes = [(rng.choice([2, 60, 3000]), dims[0] if pooling == "none" else d) for d in dims]
    group = make(emulate, shapes, random_spec(rng), variant)
    train(group, ragged(len(dims), rng.randint(1, 40), seed=seed), skew=rng.random() < 0.5)
