"""The numbers that a bundle stores with a program, by which a later release knows not to run it."""

# Of all that a family's programs share with the host, or leave in memory for each other. For an
# embedding that is its records, the places of its tables and values, its programs' inputs, a sort's
# scratch and the cache's directory. Raise it when any of that changes its form or its meaning.
LAYOUTS = {"embedding": 8, "gemm": 1, "clear_batch": 1, "quantizer": 1, "recode": 1, "route": 1}

# Raise one when its programs call a new function, or when a fix changes what they compute. Then
# withdraw the revisions that were wrong.
REVISIONS = {"embedding": 1, "gemm": 1, "clear_batch": 1, "quantizer": 1, "recode": 1, "route": 1}

# By family and revision, what was wrong with it, such as "it lost the last row of a long bag".
WITHDRAWN: dict[tuple[str, int], str] = {}
