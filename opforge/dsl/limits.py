"""The most that a spec may hold. Each limit keeps loading, or compiling, to a few seconds."""

FILE_CHARACTERS = 131_072
FILES = 32  # The spec and everything that it imports.
BLOCKS = 64  # Per file.
DEPTH = 120  # Of one expression: each operator of a chain and each `fn` call is a level.
NODES = 4_000  # Of one block, with every `fn` expanded.
FILE_NODES = 50_000
ARGUMENTS = 64  # Parameters, states, globals, inputs and outputs of one block.
RULES = 128  # Per block.
AXES = 32  # Per block.
AXIS_VALUES = 64
INDEX_BLOCK = 65_536
ROW_BLOCKS = (16, 32, 64, 128, 256, 512, 1024)  # Of an optimizer's columns.
BAG_REDUCTIONS = 8  # Over the positions of a bag, in one pooling.
FACTORS = 64  # In one `sum(k: ...)`.
RULE_STEPS = 200_000  # Nodes of rules evaluated in the search for a legal variant.
ERRORS = 50
