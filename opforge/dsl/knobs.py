"""What a `schedule` may tune for each op family, and the values that the skeletons can build."""

KNOBS: dict[str, dict[str, tuple[int, ...]]] = {
    "embedding": {
        "threads": (64, 128, 256),
        "per_lane": (4, 8, 16),
        "unroll": (1, 2, 4, 8),
    },
    "gemm": {
        "tile_m": (16, 32, 64, 128, 224, 256),
        "tile_n": tuple(range(16, 257, 16)),
        "stages": tuple(range(2, 17)),
        "cluster_m": (1, 2),
        "cluster_n": (1, 2, 4),
        "split_k": (1, 2, 4, 8),
        "pingpong": (0, 1),
        "stagger": (0, 1),
        "split_last": (0, 1),
        "prefetch": (0, 1),
        "streaming": (0, 1),
        "waves": (1, 2, 4, 8),
    },
}
# A spec may have its own meaning for these names, and a tuning entry that lacks one means 0.
LATER_KNOBS = ("stagger", "split_last", "prefetch", "streaming")
# What Hopper's own knobs are on any other target.
HOPPER_KNOBS = {"cluster_m": 1, "cluster_n": 1, "pingpong": 0} | dict.fromkeys(LATER_KNOBS, 0)
