"""TorchRec's sharders, with opforge's kernels in the place of its fused ones.

The names exported here are public; every submodule is private.
"""

from opforge.torchrec.sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder
from opforge.torchrec.training import accumulate, freeze, thaw

__all__ = [
    "EmbeddingBagCollectionSharder",
    "EmbeddingCollectionSharder",
    "accumulate",
    "freeze",
    "thaw",
]
