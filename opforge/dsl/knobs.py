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
        "cluster_n": (1, 2),
        "split_k": (1, 2, 4, 8),
        "pingpong": (0, 1),
        "waves": (1, 2, 4, 8),
    },
}
