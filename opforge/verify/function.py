"""A user's own version of an op: calling it, and telling where the kernels differ from it."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import DType
from opforge.dsl.reference.blame import spelled
from opforge.dsl.reference.evaluator import Array
from opforge.errors import ArgumentError
from opforge.runtime.host_copy import host_copy
from opforge.verify.compare import right

_MOST_LINES = 16


@dataclass(frozen=True)
class Terms:
    """Of one round of a check. Only in the `usual` one must ordinary inputs give finite results."""

    parameters: Mapping[str, float]
    sizes: Mapping[str, int]
    inputs: Mapping[str, Any]
    rtol: float
    atol: float
    rng: np.random.Generator
    usual: bool

    @property
    def rounded(self) -> dict[str, float]:
        """The parameters as a kernel has them."""
        return {name: float(np.float32(value)) for name, value in self.parameters.items()}


class Refused(ArgumentError):
    """The function raised, or gave arrays of other shapes."""


class Function:
    """It gets float64 NumPy arrays. If it refuses those, it gets float32 tensors of PyTorch."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ArgumentError(
                f"function is {function!r:.60}; expected a NumPy or PyTorch function"
            )
        name = getattr(function, "__name__", "")
        self.name, self._function = name if name.isidentifier() else "the function", function
        try:
            self._parameters = dict(
                inspect.signature(getattr(function, "forward", function)).parameters
            )
        except ValueError:  # A builtin may have none.
            self._parameters = {}
        torch = sys.modules.get("torch")
        self._libraries: dict[str, Callable[[Array], Any]] = {"NumPy arrays": np.array}
        if torch:
            self._libraries["PyTorch tensors"] = lambda array: torch.tensor(
                array, dtype=torch.float32 if array.dtype.kind == "f" else None
            )

    def names(self, name: str) -> bool:
        """Whether it has such a parameter."""
        return _keyword(name) in self._parameters

    def __call__(
        self,
        ordered: Mapping[str, Array],
        named: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> dict[str, Array]:
        """Its results in float64, by the names of `shapes`. It may give only the first few.

        Of `named` it gets what it asks for. If it gives None, it has changed its arguments.
        """
        (places, keywords), errors = self._bind(ordered, named), {}
        for library, convert in list(self._libraries.items()):
            given = {
                name: ordered[name] if name in ordered else named[name]
                for name in places + keywords
            }
            for name, array in given.items():
                if isinstance(array, np.ndarray):
                    given[name] = convert(
                        array.astype(np.int64 if array.dtype.kind == "i" else np.float64)
                    )
            try:
                with np.errstate(all="ignore"):
                    by_name = {_keyword(name): given[name] for name in keywords}
                    result = self._function(*(given[name] for name in places), **by_name)
            except Exception as error:
                errors[library] = error
                continue
            self._libraries = {library: convert}
            if result is None:
                result = {name: given[name] for name in shapes if name in given}
            return self._results(result, shapes)
        said = "".join(f"\n  on {x}, {type(e).__name__}: {e}" for x, e in errors.items())
        arrays = ", ".join(f"{name} {array.shape}" for name, array in ordered.items())
        raise Refused(f"{self.name} raised, given {arrays}:{said}") from [*errors.values()][-1]

    def _bind(
        self, ordered: Mapping[str, Array], named: Mapping[str, Any]
    ) -> tuple[list[str], list[str]]:
        """What goes by position, and what by name. `ordered` goes by name if it has them all."""
        parameters = self._parameters.values()
        takers = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        by_name = {p.name for p in takers} >= set(map(_keyword, ordered))
        places = [] if by_name else list(ordered)
        filled = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][: len(places)]
        offered = {
            _keyword(x): x
            for x in (*ordered, *named)
            if x not in places and _keyword(x) not in filled
        }
        for p in takers:
            if p.default is p.empty and p.name not in (*offered, *filled):
                raise ArgumentError(
                    f"{self.name} takes {p.name}, which the op lacks. It gets "
                    f"({', '.join(ordered)}), and by name any of: {', '.join(named) or 'nothing'}"
                )
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        return places, [x for key, x in offered.items() if takes_all or key in self._parameters]

    def _results(self, result: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        if isinstance(result, Mapping):
            named = {str(name).removesuffix("'"): value for name, value in result.items()}
        else:
            values = result if isinstance(result, tuple | list) else [result]
            named = dict(zip(shapes, values, strict=False)) if len(values) <= len(shapes) else {}
        if not named or not named.keys() <= shapes.keys():
            raise ArgumentError(
                f"{self.name} must give {', '.join(shapes)}, in this order or as a dict by name"
            )
        arrays = {}
        for name, value in named.items():
            label = f"{self.name}'s {name}"
            array = np.asarray(value) if isinstance(value, int | float) else host_copy(label, value)
            if np.squeeze(array).shape != tuple(size for size in shapes[name] if size != 1):
                raise Refused(f"{label} has shape {array.shape}; expected {shapes[name]}")
            arrays[name] = array.astype(np.float64).reshape(shapes[name])
        return arrays


def _keyword(name: str) -> str:
    return name + "_" * iskeyword(name)


@dataclass(frozen=True)
class Result:
    """One array, by the kernels, by the function, and by the spec's equations in float64."""

    name: str
    dtype: DType
    kernels: Array
    function: Array
    equations: Array
    allowed: Array

    def difference(
        self, function: Function, terms: Terms, there: Callable[[tuple[int, ...]], Sequence[str]]
    ) -> str:
        """`there` tells the values of the equations at a position."""
        got, dtype = self.kernels.astype(np.float64), self.dtype
        allowed = self.allowed + terms.atol + terms.rtol * np.nan_to_num(np.abs(self.function))
        faithful = right(got, self.equations, dtype, self.allowed)
        # A function that rounds its result may do so the other way, and both be right.
        both = faithful & right(self.function, self.equations, dtype, self.allowed)
        if not (wrong := ~(right(got, self.function, dtype, allowed) | both)).any():
            return ""
        with np.errstate(all="ignore"):
            margin = allowed + dtype.spacing(self.function) / 2
            excess = np.nan_to_num(np.abs(got - self.function) / margin, nan=np.inf)
        at = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, excess, -1)), wrong.shape)))
        rows = {
            "the kernels": f"{spelled(got[at])}, in {dtype}",
            function.name: f"{spelled(self.function[at])}, give or take {margin[at]:.2g}",
            "the equations": f"{spelled(self.equations[at])}, in float64",
        }
        width = max(map(len, rows))
        verdict = (
            f"The kernels follow the spec, so the spec and {function.name} say different things."
            if faithful[at]
            else "The kernels do not follow the spec here; `opforge run` compares just those two."
        )
        lines = [
            f"{self.name} differs in {wrong.sum()} of {wrong.size} values, most at {list(at)}:",
            *(f"  {label:<{width}}  {text}" for label, text in rows.items()),
            f"{verdict} There the spec has",
            *(f"  {line}" for line in there(at)[-_MOST_LINES:]),
        ]
        return "\n".join(lines)


def heading(op: ir.Op, function: Function, case: str, terms: Terms) -> str:
    used = {param.name: terms.parameters[param.name] for param in op.params if param.used}
    values = ", ".join(f"{name}={value:g}" for name, value in used.items())
    return f"{op.name} does not match {function.name} on {case}" + f", with {values}" * bool(values)
