"""What an op says of its inputs and outputs."""

import inspect

import ml_dtypes
import numpy as np
import pytest

from opforge import ArgumentError, GemmOp, load, loads

KEYWORDS = """quantizer odd(lambda, out = 2, unread = 1) {
  require lambda > 0 because "<script>alert(1)</script>"
  input from[m, n]: f32
  output q[m, n]: f32
  q[m, n] = if from[m, n] < 0 then out else lambda * from[m, n]
}"""


def test_inputs_and_outputs_follow_the_variant_and_the_target():
    op = load("std.swiglu", target="gfx942").op()
    assert list(op.inputs) == ["a", "wg", "wu", "sa", "sg", "su"]
    assert op.inputs["a"].dtype == ml_dtypes.float8_e4m3fnuz
    assert repr(op.outputs["sy"]) == "float32[m, n // 128]"
    assert load("std.gemm_grouped").op().inputs["w"].shape == ("g", "n", "k")
    assert "bias" not in load("std.gemm").op().inputs
    tables = load("std.sgd").op(weighted=True, output_type="f16")
    assert list(tables.inputs) == ["ids", "offsets", "sample_weights"]
    assert tables.outputs["output"].dtype == np.float16


def test_the_signature_is_what_a_call_takes():
    op, x = loads(KEYWORDS, emulate=True).op(), np.array([[-1, 1]], np.float32)
    signature = inspect.signature(op)
    assert str(signature) == (
        "(from_: float32[m, n], *, lambda_, out_=2.0, out=None, stream=None) -> float32[m, n]"
    )
    bound = signature.bind(from_=x, lambda_=3)
    bound.apply_defaults()
    assert op(**bound.arguments).tolist() == op(**{"from": x, "lambda": 3}).tolist() == [[2, 3]]
    with pytest.raises(ArgumentError, match="no input or parameter lambda"):
        op(x, lambda_=1, **{"lambda": 2})
    assert "_resolve" in inspect.signature(GemmOp).parameters


def test_html_shows_the_op_and_escapes_its_text():
    html = loads(KEYWORDS).op()._repr_html_()
    assert "<code>from: float32[m, n]</code>" in html and "from[m, n] &lt; 0" in html
    assert "<script>" not in html and "&lt;script&gt;" in html
    html = load("std.adam").op(wt="f16").with_schedule(threads=64)._repr_html_()
    assert "<code>wt=f16</code>" in html and "<code>threads=64</code>" in html
