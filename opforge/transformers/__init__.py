"""FP8 language models in Hugging Face's transformers, on opforge's kernels.

The names exported here are public; every submodule is private.
"""

from opforge.transformers.graphs import capture, generate
from opforge.transformers.loading import load

__all__ = ["capture", "generate", "load"]
