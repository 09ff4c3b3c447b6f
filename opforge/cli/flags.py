"""Sizes and paths as the command line spells them."""

import argparse
import re
from pathlib import Path

from opforge.errors import OpforgeError
from opforge.paths import local_path


def path(text: str) -> Path:
    """argparse would put its own words in the place of a `ValueError`'s."""
    return local_path(text, OpforgeError)


def size(text: str) -> int:
    """Such as 4096, 1_000_000, 1e6, 500k or 2M. The suffixes are powers of ten."""
    found = re.fullmatch(r"(\d{1,12})(?:e(\d)|([kmg]))?", text.strip().replace("_", "").lower())
    if not found or not int(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    exponent = int(found[2] or 0) + {"k": 3, "m": 6, "g": 9, None: 0}[found[3]]
    return int(int(found[1]) * 10**exponent)


def sizes(text: str) -> list[int]:
    """With commas or `x` between them."""
    return [size(part) for part in re.split("[,xX]", text)]
