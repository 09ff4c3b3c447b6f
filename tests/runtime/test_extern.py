"""`extern fn`: which body runs, and whose fault an error is."""

from dataclasses import replace

import numpy as np
import pytest

import opforge
from opforge.dsl.canonical import canonical
from opforge.errors import CompileError
from opforge.lowering.targets import TARGETS
from opforge.runtime.compilers import compile_source
from tests.embedding.helpers import make, ragged, train

SPEC = '''extern fn mix(a, b) = 2 * a + b
on cuda """
  # define TWICE(x) \\
    (x + x)
  float y;  // A "quote", a } and an é.
  asm("add.f32 %0, %1, %2;" : "=f"(y) : "f"(TWICE(a)), "f"(b));
  return y;
"""
on hip """return __builtin_fmaf(2, a, b);"""
on sm_89 """return b + a + a;"""
extern fn outer(x) = mix(x, 1)
on gfx950 """return 2 * x + 1;"""
'''
QUANTIZER = """quantizer q {
  input x[m, n]: f32
  output y[m, n]: f32
  y[m, n] = mix(x[m, n], outer(max(n: x[m, n]))) + mix(1, 2)
}"""
X = np.arange(64, dtype=np.float32).reshape(4, 16)
Y = 2 * X + 2 * X[:, -1:] + 1 + 4


def source_of(text, target):
    op = opforge.loads(text + QUANTIZER).op()
    return op._sources(op._resolve(target), TARGETS[target])[0]


def test_it_runs(where):
    np.testing.assert_array_equal(opforge.loads(SPEC + QUANTIZER, **where).op()(X), Y)


def test_it_runs_in_an_optimizer_and_its_rules(emulate):
    body = """require outer(lr) < 3 because "it is a test"
    w'[d] = mix(w[d] / 2, -outer(lr) * outer(mean(d: g[d])) * g[d])"""
    spec = f"{SPEC}optimizer o(lr) {{\n{body}\n}}"
    train(make(emulate, [(9, 4)], spec), ragged(1), steps=1)
    with pytest.raises(opforge.ArgumentError, match="it is a test"):
        make(emulate, [(9, 4)], spec, lr=1)


def test_a_gpu_runs_the_body_and_the_emulator_the_meaning(emulate):
    text = 'extern fn mix(a, b) = 1\non cuda """return 2;"""\non hip """return 2;"""\n'
    op = opforge.loads(text + "fn outer(x) = x\n" + QUANTIZER, emulate=emulate).op()
    assert (op(X) == (2 if emulate else 3)).all()


@pytest.mark.parametrize(
    ("target", "body"), [("sm_90", "TWICE(a)"), ("sm_89", "b + a + a"), ("gfx942", "fmaf(2, a, b)")]
)
def test_the_closest_body_is_compiled(target, body):
    source = source_of(SPEC, target)
    assert body in source.text and source.text.count("#else  // extern") == 1
    assert compile_source(source).path.stat().st_size


def test_a_missing_body_is_told_and_a_changed_one_is_another_op():
    op, other = (opforge.loads(t + QUANTIZER).op() for t in (SPEC, SPEC.replace("x + x", "2 * x")))
    assert "<string>:11: on sm_90 outer has no body" in op._resolve("sm_90").variant.reasons[0]
    assert not op._resolve("gfx950").variant.reasons
    assert canonical(op._resolve("sm_90")) != canonical(other._resolve("sm_90"))


@pytest.mark.parametrize(
    ("target", "right", "wrong", "words"),
    [
        (
            "sm_90",
            "return y",
            "return z",
            r"2: error: the body of `mix`(?s:.*)<string>\(7\).*\"z\"",
        ),
        ("sm_90", "add.f32", "sum.f32", "2: error: the body of `mix` does not compile for sm_90"),
        ("gfx950", "x + 1;", "x + 1; {", "12: error: the body of `outer`"),
    ],
)
def test_an_error_in_a_body_is_the_users(target, right, wrong, words):
    with pytest.raises(CompileError, match=f"^<string>:{words}") as caught:
        compile_source(source_of(SPEC.replace(right, wrong), target))
    assert "bug" not in str(caught.value)


def test_an_error_elsewhere_is_not():
    source = source_of(SPEC, "sm_90")
    with pytest.raises(CompileError, match="a bug in opforge"):
        compile_source(replace(source, text=source.text + "nonsense"))
