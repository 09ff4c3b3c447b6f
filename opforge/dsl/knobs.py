"""What a `schedule` may tune for each op family, and the values that the skeletons can build."""

# An option has its first value in a tuning entry that leaves it out, and a spec's own name hides
# it. So adding one changes the meaning of no stored spec or entry, and every new knob is one.
OPTIONS: dict[str, tuple[int, ...]] = {
    "stagger": (0, 1),
    "split_last": (0, 1),
    "prefetch": (0, 1),
    "streaming": (0, 1),
    "run_ahead": (0, 1),
    "adaptive": (0, 1),
    "direct": (0, 1),
}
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
        **OPTIONS,
        "waves": (1, 2, 4, 8),
    },
}
