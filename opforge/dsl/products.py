"""Splits each `sum(k: ...)` into a matrix product, its block scale and factors free of k."""

from dataclasses import replace

from opforge.dsl import limits, nodes
from opforge.dsl.diagnostics import Problem
from opforge.dsl.folding import fresh
from opforge.dsl.ir import Call, Equation, Expr, Index, Loc, Product, Reduce, Ref, names_in, needed

_M, _N, _K = Index("m"), Index("n"), Index("k")
_FORM = "write `sum(k: a[m, k] * b[n, k] * SCALES)`, with scales free of `k` or per `k // 128`"

_Factor = tuple[Expr, bool]  # And whether it divides.


def split_products(
    equations: tuple[Equation, ...], outputs: list[str], taken: set[str]
) -> tuple[tuple[Product, ...], tuple[Equation, ...]]:
    """The products, and the equations that compute `outputs` from them."""
    splitter = _Splitter(equations, taken)
    epilogue = tuple(
        splitter.equation(equation)
        for equation in needed(equations, outputs)
        if all(index.name != "k" for index in equation.indices)
    )
    epilogue = needed(epilogue, outputs)
    used = names_in(*(equation.expr for equation in epilogue))
    return tuple(product for product in splitter.products if product.name in used), epilogue


def _has_k(expr: Expr) -> bool:
    return any(index.name == "k" for index in expr.varies)


class _Splitter:
    def __init__(self, equations: tuple[Equation, ...], taken: set[str]):
        self.products: list[Product] = []
        self._definitions = {equation.name: equation.expr for equation in equations}
        self._taken = taken | set(self._definitions)
        self._room = 2 * limits.NODES

    def equation(self, equation: Equation) -> Equation:
        self._name, self._loc = equation.name, equation.loc
        expr = self._rewrite(equation.expr, 1)
        nodes.measure(expr, equation.loc)
        return replace(equation, expr=expr)

    def _visit(self, depth: int) -> None:
        self._room -= 1
        if depth > limits.DEPTH:
            raise nodes.too_deep(self._loc)
        if self._room < 0:
            raise nodes.too_large(self._loc)

    def _rewrite(self, expr: Expr, depth: int) -> Expr:
        self._visit(depth)
        if isinstance(expr, Call):
            args = [self._rewrite(arg, depth + 1) for arg in expr.args]
            return nodes.with_args(expr, args)
        if not isinstance(expr, Reduce):
            return expr
        if expr.index != "k":
            body = self._rewrite(expr.body, depth + 1)
            return nodes.reduce(expr.op, expr.index, body, expr.block, expr.loc)
        factors = self._factors(expr)
        left, right = _operands([f for f in factors if _K in f[0].varies], expr.loc)
        rest = [
            (self._inline(f, depth) if _has_k(f) else self._rewrite(f, depth + 1), divides)
            for f, divides in factors
            if _K not in f.varies
        ]
        scales = [factor for factor in rest if _has_k(factor[0])]
        free = [factor for factor in rest if not _has_k(factor[0])]
        product = self._product(left, right, _chain(scales, expr.loc) if scales else None, expr.loc)
        return _chain([(product, False), *free], expr.loc)

    def _factors(self, total: Reduce) -> list[_Factor]:
        factors: list[_Factor] = []
        stack = [(total.body, False)]
        while stack:
            expr, divides = stack.pop()
            self._visit(1)
            match expr:
                case Ref(name=name) if _has_k(expr) and name in self._definitions:
                    stack.append((self._definitions[name], divides))
                case Call(function="*" | "/", args=(left, right)) if _has_k(expr):
                    stack += [(right, divides != (expr.function == "/")), (left, divides)]
                case Call(function="negate", args=(operand,)) if _K in expr.varies:
                    stack += [(nodes.const(-1.0, expr.loc), False), (operand, divides)]
                case _:
                    factors.append((nodes.as_real(expr), divides))
            if len(factors) > limits.FACTORS:
                cause = f"this sum is over the limit of {limits.FACTORS} factors"
                raise Problem(total.loc, cause, "combine the scales in an equation")
        return factors

    def _inline(self, expr: Expr, depth: int) -> Expr:
        self._visit(depth)
        if isinstance(expr, Reduce):
            cause = "a scale of a block of `k` cannot depend on a reduction"
            raise Problem(expr.loc, cause, "compute it beforehand, and pass it as an input")
        if isinstance(expr, Call):
            args = [self._inline(arg, depth + 1) for arg in expr.args]
            return nodes.with_args(expr, args)
        if type(expr) is Ref and expr.name in self._definitions:
            return self._inline(self._definitions[expr.name], depth + 1)
        if isinstance(expr, Ref) and expr.kind == "int":
            cause = "a scale of a block of `k` cannot depend on an int input or an index"
            raise Problem(expr.loc, cause, "make this a factor of its own, or pass it as f32")
        return expr

    def _product(self, left: str, right: str, scale: Expr | None, loc: Loc) -> Ref:
        if scale:
            nodes.measure(scale, loc)
        same = (
            p for p in self.products if (p.left, p.right, p.block_scale) == (left, right, scale)
        )
        if (product := next(same, None)) is None:
            name = fresh(f"{self._name}_acc", self._taken)
            self.products.append(product := Product(name, left, right, scale, loc))
        return Ref("real", frozenset((_M, _N)), loc, product.name)


def _operands(factors: list[_Factor], loc: Loc) -> tuple[str, str]:
    left: list[str] = []
    right: list[str] = []
    for factor, divides in factors:
        if not isinstance(factor, Ref):
            cause = "matrix cores only multiply operands: this is computed for every `k`"
            raise Problem(factor.loc, cause, _FORM)
        if divides:
            raise Problem(factor.loc, "matrix cores cannot divide by an operand", _FORM)
        (left if _M in factor.varies else right).append(factor.name)
    if len(left) != 1 or len(right) != 1:
        found = f"{len(left)} and {len(right)}"
        raise Problem(
            loc, f"a product has one `[m, k]` and one `[n, k]` operand, not {found}", _FORM
        )
    return left[0], right[0]


def _chain(factors: list[_Factor], loc: Loc) -> Expr:
    if factors[0][1]:
        factors = [(nodes.const(1.0, loc), False), *factors]
    result = factors[0][0]
    for factor, divides in factors[1:]:
        result = nodes.call("/" if divides else "*", loc, result, factor)
    return result
