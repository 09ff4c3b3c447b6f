"""The fix for a name that means nothing here.

Such a name is a standard spec's, another language's word for something, a thing that the language
lacks, or a slip of the fingers. Only the last is answered with a name that looks like it.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from opforge.dsl.diagnostics import closest
from opforge.dsl.dtypes import DTYPES

_STANDARD = Path(__file__).parent.parent / "specs"


def _table(groups: Mapping[str, str]) -> dict[str, str]:
    return {name: value for names, value in groups.items() for name in names.split()}


_FUNCTIONS = _table(
    {
        "arctan2": "atan2(y, x)",
        "atan arctan": "atan2(x, 1)",
        "asin arcsin": "atan2(x, sqrt(1 - x^2))",
        "acos arccos": "atan2(sqrt(1 - x^2), x)",
        "tan": "sin(x) / cos(x)",
        "sinh": "(expm1(x) - expm1(-x)) / 2",
        "cosh": "(exp(x) + exp(-x)) / 2",
        "atanh arctanh": "(log1p(x) - log1p(-x)) / 2",
        "erfc": "1 + erf(-x)",
        "ln": "log(x)",
        "log10": "log(x) / log(10)",
        "exp10": "10^x",
        "power": "x^y",
        "square": "x^2",
        "reciprocal rcp": "1 / x",
        "hypot": "sqrt(x^2 + y^2)",
        "fma": "a * b + c",
        "mod fmod remainder": "a % b",
        "fabs absolute": "abs(x)",
        "copysign": "if y < 0 then -abs(x) else abs(x)",
        "signbit": "x < 0",
        "maximum fmax": "max(a, b)",
        "minimum fmin": "min(a, b)",
        "clip": "clamp(x, low, high)",
        "where select": "if C then A else B",
        "rint": "round(x)",
        "trunc": "int(x)",
        "float": "real(x)",
        "isnan": "x != x",
        "isinf": "abs(x) == inf",
        "norm": "sqrt(sum(d: x[d]^2))",
        "dot": "sum(d: x[d] * y[d])",
        "matmul": "sum(k: a[m, k] * b[n, k])",
        "amax": "max(d: x[d])",
        "amin": "min(d: x[d])",
        "avg average": "mean(d: x[d])",
        "var variance": "mean(d: x[d]^2) - mean(d: x[d])^2",
        "logsumexp": "log(sum(d: exp(x[d])))",
        "softmax": "exp(x[d]) / sum(d: exp(x[d]))",
        "gather take": "x[token[m], n]",
        "any": "max(d: if C then 1 else 0) > 0",
        "all": "min(d: if C then 1 else 0) > 0",
    }
)
_LACKING = _table(
    {
        "rand randn random uniform normal dropout": "random numbers",
        "argsort sort topk median": "way to sort elements",
        "cumsum cumprod cummax scan": "scans",
        "prod product": "product over an index",
        "roll transpose reshape concat": "way to move elements",
        "asinh acosh arcsinh arccosh sinc erfinv gamma lgamma ldexp frexp": "such function",
    }
)
_DTYPES = _table(
    {
        "float float32 fp32": "f32",
        "half float16 fp16": "f16",
        "bfloat16": "bf16",
        "fp8 f8 float8 e4m3fn float8_e4m3fn": "e4m3",
        "bf8 float8_e5m2": "e5m2",
        "int8": "i8",
        "int16": "i16",
        "int int32": "i32",
        "long int64": "i64",
    }
)
_FORMAT = re.compile(r"(mx|nv)?(u|i|u?int|[btn]?f|fp|float|complex)\d+.*|u?e\dm\d.*|bool|double")


@cache
def _standard(keyword: str) -> dict[str, str]:
    """The import of each name that a standard spec defines with this keyword."""
    return {
        name: f"import std.{path.stem} ({name})"
        for path in _STANDARD.glob("*.op")
        for name in re.findall(rf"^{keyword} (\w+)", path.read_text("utf-8"), re.MULTILINE)
    }


def typo(word: str, known: Iterable[str]) -> str:
    match = closest(word, known, 0.75)
    return f"did you mean `{match}`?" if match else ""


def for_function(name: str, known: Iterable[str]) -> str:
    standard, plain = _standard("fn"), name.lower()
    if name in standard:
        return f"add `{standard[name]}`"
    if plain in _FUNCTIONS:
        return f"the language has no `{name}`: write `{_FUNCTIONS[plain]}`"
    if plain in _DTYPES or plain in DTYPES:
        return f"to round to a dtype, write `cast(x, {_DTYPES.get(plain, plain)})`"
    own = f"define it with `fn {name}(x) = ...`"
    if plain in _LACKING:
        instead = own if _LACKING[plain] == "such function" else "compute it outside the op"
        return f"the language has no {_LACKING[plain]}: {instead}"
    return typo(name, known) or f"the language has no such function: {own}"


def for_reduction(name: str, ranks: bool) -> str:
    """`ranks` is whether this block has `argmax` and `argmin`."""
    known = ["sum", "mean", "max", "min", *["argmax", "argmin"] * ranks]
    only = f"this block reduces only with `{'`, `'.join(known[:-1])}` and `{known[-1]}`"
    if ":" in (formula := _FUNCTIONS.get(name, "")):
        return f"{only}: write `{formula}`"
    return only if name in _LACKING else typo(name, known) or only


def for_name(name: str, own: Iterable[str], built_in: Iterable[str]) -> str:
    if name.lower() == "nan":
        return "the language has no constant for NaN; `x != x` tests for one"
    if match := closest(name, own):
        return f"did you mean `{match}`?"
    return typo(name, built_in) or "define it, or add it to the parameters"


def for_dtype(name: str, aliases: Iterable[str]) -> str:
    listed = f"use one of {', '.join(DTYPES)}"
    if (plain := name.lower()) in _DTYPES or plain in DTYPES:
        return f"did you mean `{_DTYPES.get(plain, plain)}`?"
    if _FORMAT.fullmatch(plain):
        return f"the language has no such format: {listed}"
    return typo(name, [*DTYPES, *aliases]) or listed


def for_index(roles: Mapping[str, str]) -> str:
    """`roles` maps the names of a GEMM's or a quantizer's indices to m, n, k and g."""
    names = {role: f"`{name}`" for name, role in roles.items()}
    has = f"rows {names['m']}, columns {names['n']}"
    if "k" not in names:
        return f"a quantizer has only {has}, and blocks of them"
    has += f", a batch or groups {names['g']}" if "g" in names else ""
    return (
        f"a GEMM has only {has} and one summed index, {names['k']}; "
        "a product over another index needs an op of its own"
    )


def for_optimizer(name: str, known: Iterable[str]) -> str:
    if standard := _standard("optimizer").get(name):
        return f"add `{standard}`"
    return (
        typo(name, known)
        or "define it with `optimizer`, or import it; `opforge list` names the standard ones"
    )
