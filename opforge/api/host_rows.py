"""A table or state in host memory, as an array that is never behind its group."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_FORM = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize"}


class _Copy(np.ndarray[Any, Any]):
    """Of a part of a table. Assignments reach the table, and other writes find it read-only."""

    _original: Callable[[], np.ndarray[Any, Any]] | None = None

    @classmethod
    def of(cls, part: np.ndarray[Any, Any], original: Callable[[], np.ndarray[Any, Any]]) -> Self:
        copy = np.array(part).view(cls)
        copy.flags.writeable, copy._original = False, original
        return copy

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return np.asarray, (np.array(self),)

    def __getitem__(self, key: Any) -> Any:
        part, original = np.asarray(self)[key], self._original
        if original and np.may_share_memory(part, self):
            return _Copy.of(part, lambda: original()[key])
        return part

    def __setitem__(self, key: Any, values: Any) -> None:
        if self._original is None:
            return super().__setitem__(key, values)
        self._original()[key] = values
        self._refresh()

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        out = options.get("out", inputs[:1] if method == "at" else ())
        written = {id(v): v._original() for v in out if isinstance(v, _Copy) and v._original}

        def plain(values: tuple[Any, ...]) -> tuple[Any, ...]:
            own = (np.asarray(v) if isinstance(v, _Copy) else v for v in values)
            return tuple(written.get(id(v), array) for v, array in zip(values, own, strict=True))

        if "out" in options:
            options["out"] = plain(out)
        result = getattr(ufunc, method)(*plain(inputs), **options)
        for copy in (v for v in out if id(v) in written):
            copy._refresh()
        return out[0] if len(options.get("out", ())) == 1 else result

    def __dlpack__(self, **options: Any) -> Any:
        """The table's own memory, since PyTorch would write to a read-only copy."""
        return (self._original() if self._original else np.asarray(self)).__dlpack__(**options)

    def _refresh(self) -> None:
        assert self._original and self.base is not None
        self.base[...] = self._original()


class HostRows(NDArrayOperatorsMixin):
    """Acts as a NumPy array. Each use first waits for the group, and for its cache's rows."""

    def __init__(self, array: np.ndarray[Any, Any], settle: Callable[[bool], None]) -> None:
        """`settle` is told whether the rows may be changed."""
        self._array, self._settle = array, settle

    def __repr__(self) -> str:
        return f"<{self._array.dtype} {list(self._array.shape)} in host memory>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling and copying give a plain array."""
        return np.asarray, (self.get(),)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> Any:
        """A copy, which leaves the cache as it is."""
        self._settle(False)
        part = self._array[key]
        if not np.may_share_memory(part, self._array):  # On the device too, this would be a copy.
            return part.copy()
        return _Copy.of(part, lambda: np.asarray(self)[key])

    def __setitem__(self, key: Any, values: Any) -> None:
        np.asarray(self)[key] = values

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """The memory itself, which is current until the group's next call."""
        self._settle(not copy)
        return np.array(self._array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(np.asarray(v) if isinstance(v, HostRows) else v for v in values)

        if out := options.get("out", ()):
            options["out"] = plain(out)
        result = getattr(ufunc, method)(*plain(inputs), **options)
        return out[0] if len(out) == 1 else result  # So that `rows *= 2` leaves it what it is.

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._array if name in _FORM else np.asarray(self), name)

    def get(self) -> np.ndarray[Any, Any]:
        """A copy, as CuPy's arrays give."""
        return np.array(self)
