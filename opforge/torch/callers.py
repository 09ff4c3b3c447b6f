"""Who is calling. Some of PyTorch and TorchRec tell a module nothing of what they do with it."""

import inspect
from typing import Any


def called_from(module: str) -> bool:
    """Whether a function of this module is running."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def caller(name: str) -> dict[str, Any] | None:
    """The variables of the nearest running function with this qualified name."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != name:
        frame = frame.f_back
    return frame.f_locals if frame else None
