"""The names that `on` takes."""

VENDOR_OF = {
    "sm_80": "cuda",
    "sm_89": "cuda",
    "sm_90": "cuda",
    "sm_100": "cuda",
    "sm_120": "cuda",
    "gfx90a": "hip",
    "gfx942": "hip",
    "gfx950": "hip",
}
