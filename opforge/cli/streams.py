"""Standard streams whose reader may leave. A command still does its work, and keeps its status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


class _Stream:
    """Each write is flushed, so that none is left to fail as Python exits."""

    def __init__(self, stream: TextIO, harmless: type[OSError]) -> None:
        self._stream, self._harmless = stream, harmless

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, self._harmless):
                raise OSError(error.errno, error.strerror, self._stream.name) from None
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Results that a full disk loses are an error. A stream closed from the start is None."""
    with open(os.devnull, "w", errors="replace") as nowhere:
        out: Any = _Stream(sys.stdout or nowhere, ConnectionError)
        errors: Any = _Stream(sys.stderr or nowhere, OSError)
        with redirect_stdout(out), redirect_stderr(errors):
            yield
