"""Words for a token that the grammar does not allow."""

from dataclasses import replace

from opforge.dsl.diagnostics import Problem, closest
from opforge.dsl.lexer import RESERVED, Lexeme

FORMS = {
    "import": "import std.act (silu)",
    "fn": "fn mix(a, b, t) = t * a + (1 - t) * b",
    "extern": "extern fn quick(x) = tanh(x)",
    "math": "math fast",
    "type": "type fp8 = e4m3",
    "optimizer": "optimizer NAME(lr, eps = 1e-8) {",
    "embedding": "embedding NAME {",
    "gemm": "gemm NAME {",
    "quantizer": "quantizer NAME {",
    "schedule": "schedule NAME on sm_90 {",
    "variant": "variant NAME in {a, b}",
    "require": 'require CONDITION because "REASON"',
    "prefer": 'prefer CONDITION because "REASON"',
    "on": 'on hip prefer CONDITION because "REASON"',
    "state": "state m[d]: f32 = 0",
    "table": "table w[d]: f32",
    "input": "input a[m, k], b[n, k]: e4m3",
    "output": "output y[m, n]: bf16",
    "read": "read 0.5 * w[d]",
    "global": "global NAME = max(row: VALUE) every PERIOD",
    "update": "update OPTIMIZER",
    "accumulate": "accumulate fast",
    "group": "group m by sizes",
    "tune": "tune stages in {3, 4}",
    "key": "key bucket(m), n, k",
}
_OTHER_LANGUAGES = {"from": "import", "def": "fn"}
_WRAP = "a newline ends a statement: put brackets around one that spans lines"
_NO_MUTATION = "nothing is changed in place: define the next value, as in `h' = h + 1`"
_FOREIGN = {
    "**": "write a power as `x^2`",
    "&&": "write `and`",
    "&": "write `and`",
    "||": "write `or`",
    "|": "write `or`",
    "!": "write `not`",
    "?": "write `if CONDITION then A else B`",
    "@": "write a matrix product as `sum(k: a[m, k] * b[n, k])`",
    "'": 'a prime follows a name directly, as in `w\'[d]`, and a reason is in "double quotes"',
    '"': 'close the string with `"` on the same line',
    **dict.fromkeys(("+=", "-=", "*=", "/="), _NO_MUTATION),
    **dict.fromkeys("\u2018\u2019\u2032", "write a plain `'`"),
    **dict.fromkeys("\u201c\u201d", 'write a plain `"`'),
    **dict.fromkeys("\u2013\u2014\u2212", "write a plain `-`"),
}
_FOLLOWER = {"if": "then", "then": "else", "(": ")", "[": "]"}
_NOUNS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a quoted reason",
    "and": "an operator",
    "CODE": 'a body in """triple quotes"""',
}


def explain(tokens: tuple[Lexeme, ...], position: int, expected: set[str]) -> Problem:
    """The error for `tokens[position]`; one past the last token is the end of the line."""
    first, last = tokens[0], tokens[-1]
    is_equation = len(tokens) > 1 and tokens[1].text in ("=", "[")
    form = "NAME = VALUE" if is_equation else FORMS.get(first.text, "NAME = VALUE")
    example = f"the form is `{form}`"
    if "and" in expected:  # After an operand, LALR's set holds whatever can follow one anywhere.
        expected = {"and", *_awaited(tokens[:position])}
    found = tokens[position] if position < len(tokens) else None
    if slashes := _c_comment(tokens, position):
        return Problem(slashes.loc, "this `//` is read as a division", "a comment starts with `#`")
    if found and found.text in _FOREIGN:
        return Problem(found.loc, f"unexpected `{found.text}`", _FOREIGN[found.text])
    if found and found.kind == "SYMBOL" and not found.text.isascii():
        cause = f"unexpected character `{found.text}` (U+{ord(found.text):04X})"
        return Problem(found.loc, cause, "outside comments and reasons, use only ASCII")
    if position == 1 and first.kind == "NAME" and first.text not in FORMS:
        if first.text in ("for", "while"):
            fix = "write an equation over an index, as in `u[d] = 2 * g[d]`"
            return Problem(first.loc, "a spec has no loops", fix)
        if first.text in ("const", "let", "var"):
            fix = "write `NAME = VALUE`; at the top of the file, that is a constant"
            return Problem(first.loc, f"unknown statement `{first.text}`", fix)
        if found is None or found.kind in ("NAME", "PRIMED") or found.text == ":":
            match = _OTHER_LANGUAGES.get(first.text) or closest(first.text, FORMS)
            fix = (
                f"did you mean `{match}`, as in `{FORMS[match]}`?"
                if match
                else "an equation is `NAME = VALUE`"
            )
            return Problem(first.loc, f"unknown statement `{first.text}`", fix)
    if found is None:
        end = replace(last.loc, column=last.loc.column + len(last.text))
        fix = _WRAP if "NUMBER" in expected or expected & {"then", "else"} else example
        return Problem(end, f"expected {_describe(expected)} before the end of the line", fix)
    if position == 0:
        fix = "a comment starts with `#`" if found.text in ("//", "/") else _WRAP
        if is_equation and found.text in RESERVED:
            fix = f"`{found.text}` is reserved: choose another name"
        return Problem(found.loc, f"a statement cannot start with `{found.text}`", fix)
    cause = f"expected {_describe(expected)}, found `{found.text[:40]}`"
    return Problem(found.loc, cause, _fix(found, expected) or example)


def _c_comment(tokens: tuple[Lexeme, ...], position: int) -> Lexeme | None:
    """A `//` outside an index, where no operator fits or before two words, on the error's line."""
    line, depth = tokens[min(position, len(tokens) - 1)].loc.line, 0
    for at, token in enumerate(tokens[: position + 1]):
        depth += (token.text == "[") - (token.text == "]")
        if token.text == "//" and at and not depth and token.loc.line == line:
            words = (t.kind == "NAME" and t.text != "else" for t in tokens[at + 1 : at + 3])
            return token if at == position or list(words) == [True, True] else None
    return None


def _awaited(tokens: tuple[Lexeme, ...]) -> list[str]:
    """What would end the innermost `if` or bracket that is still open."""
    pending: list[str] = []
    for token in tokens:
        if pending[-1:] == [token.text]:
            pending.pop()
        if token.text in _FOLLOWER:
            pending.append(_FOLLOWER[token.text])
    return pending[-1:]


def _describe(expected: set[str]) -> str:
    if {"NUMBER", "("} <= expected:
        return "a value"
    names = sorted(_NOUNS.get(name, f"`{name}`") for name in expected - {"$END", "PRIMED"})
    return " or ".join(names + ["the end of the line"] * ("$END" in expected))


def _fix(found: Lexeme, expected: set[str]) -> str:
    if found.text in ("if", "not") and "NUMBER" in expected:
        return f"put brackets around the `{found.text}` expression"
    if found.text == "if" or (found.text == ":" and "then" in expected):
        return "write `if CONDITION then A else B`"
    if found.text in RESERVED and "NAME" in expected:
        return f"`{found.text}` is reserved: choose another name"
    if found.text in ("<", "<=", ">", ">=", "==", "!=") and "and" in expected:
        return "comparisons do not chain: join them with `and`"
    if "and" in expected and found.text == "=":
        return "compare with `==`, or start a new line for a new equation"
    if found.kind == "NAME" and (match := closest(found.text, filter(str.islower, expected), 0.75)):
        return f"did you mean `{match}`?"
    if "and" in expected and found.kind != "SYMBOL":
        return "put an operator such as `*` before it"
    return ""
