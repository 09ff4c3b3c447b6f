"""A damaged spec gives a located error or a valid IR, and nothing else."""

import re
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import opforge
from opforge.dsl.loader import module_from_text
from opforge.dsl.resolve import resolve
from opforge.errors import SpecError, VariantError
from tests.dsl.helpers import DOC_EXAMPLES, EXAMPLES, assert_valid, places

FILES = sorted([*EXAMPLES.glob("*.op"), *(Path(opforge.__file__).parent / "specs").glob("*.op")])
TEXTS = [*DOC_EXAMPLES, *(re.sub("#.*", "", path.read_text("utf-8")) for path in FILES)]
TOKEN = re.compile(r"\"{3}|\"[^\"]*\"|[\w.]+'?|[=!<>/]+|\S|\n")
EXTRAS = ["0", "1e38", "true", "i8", "row", "(", "}", "{", "\n", ";", "\u8868", '"', "largest"]


def mutate(rng):
    tokens = TOKEN.findall(rng.choice(TEXTS))
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        alike = [token for token in tokens if token[0].isalnum() == tokens[at][0].isalnum()]
        other = rng.choice(rng.choice([alike, alike, EXTRAS]))
        tokens[at : at + 1] = rng.choice([[], [other, tokens[at]], [other], [other], [other]])
    lines = " ".join(tokens).split("\n")
    if rng.random() < 0.3:
        stranger = rng.choice(rng.choice(TEXTS).split("\n"))
        lines[rng.randrange(len(lines))] = rng.choice(["", rng.choice(lines), stranger])
    return "\n".join(lines)


def check(text, rng):
    try:
        module = module_from_text(text)
        assert module.ops or not re.search(r"^ *(gemm|embedding|optimizer) ", text, re.M)
        for name, info in module.ops.items():
            choices = {axis: rng.choice(values) for axis, values in info.axes.items()}
            assert_valid(resolve(module, name, rng.choice(["sm_90", "gfx942"]), choices))
    except SpecError as error:
        assert places(str(error))
    except VariantError as error:
        assert "refuses" in str(error)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_mutated_specs(rng):
    check(mutate(rng), rng)
