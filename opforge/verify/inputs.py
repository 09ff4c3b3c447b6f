"""A user's inputs for `opforge run`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from opforge.errors import ArgumentError


def read_arrays(path: Path) -> dict[str, np.ndarray[Any, Any]]:
    """The arrays of an .npz file, row-major and in this machine's byte order."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ArgumentError(f"{path} is not an .npz file; write one with numpy.savez")
            file.seek(0)
            arrays = {name: np.asarray(array) for name, array in np.load(file).items()}
    except ArgumentError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"cannot read arrays from {path}: {error}") from None
    return {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
