"""The structs that the host and the embedding kernels share."""

from opforge.dsl import ir
from opforge.lowering.printer import Names, c_type
from opforge.lowering.records import Field, Record


def record(name: str, *fields: str) -> Record:
    """Each field is `type name`, or `type name: note`."""
    parsed = []
    for field in fields:
        declaration, _, note = field.partition(": ")
        kind, _, field_name = declaration.rpartition(" ")
        parsed.append(Field(kind, field_name, note))
    return Record(name, tuple(parsed))


TABLE = record(
    "Table",
    "of_u32 rows",
    "of_u32 padding: The id that is skipped, or NO_ROW.",
    "int dim",
    "int number: As the user counts tables.",
    "int trained",
    "int lane_bits: log2 of the lanes that share a row.",
    "int teams: In a block of the update.",
    "int passes: Of the sort.",
    "int digit_bits",
    "int chunk: The most ids of one bag that a block of a lookup takes.",
)
SPAN = record(
    "Span",
    "of_i64 io_offset: Of the first bag, in the output and its gradient.",
    "int io_stride",
    "int table",
    "int feature",
    "int trained",
    "int first_bag",
    "int bags",
)
FEATURE = record(
    "Feature",
    "int table",
    "int before: Features of earlier tables.",
    "int peers: Features of its table.",
    "int nth: Among those.",
)
FAULT = record("Fault", "of_i64 value", "int is_id", "int feature", "int position", "int ready")
CHUNK = record(
    "Chunk",
    "int span",
    "int bag",
    "int nth: Of the bag's chunks.",
    "int done: In a bag's first chunk, how many have finished.",
)
SPAN_WORK = record(
    "SpanWork",
    "float before: The work of earlier spans.",
    "float after: With its own.",
    "int table",
    "int even: Whether the span's bags seem to have one length.",
)
FINDINGS = record("Findings", "int unusual: Whether any bag is long or bad.", "int chunks")
EXTENT = record(
    "Extent",
    "int source: A span's first position in the ids.",
    "int count",
    "int start: Its first position in the pairs.",
    "int first_tile",
    "int table",
)
LISTED = record(
    "Listed",
    "int table",
    "int source: A tile's first position in the ids.",
    "int start: Its first position in the pairs.",
    "int count",
    "int span",
    "int first_bag: Of the span's, about the first that has any of those ids,",
    "int last_bag: and about the last.",
)
SEGMENT = record(
    "Segment",
    "of_i64 first_partial",
    "int start: A table's first position in the pairs.",
    "int live: Its lookups that are not skipped.",
    "int first_tile",
    "int update_tile: Lookups in a tile of the update.",
    "int first_update: Tiles of the update that come before.",
    "int first_batch: Blocks of crossings that come before.",
)

BATCH_FIELDS = (
    "const Id* ids",
    "const Offset* offsets",
    "const float* sample_weights",
    "int* lengths: Of each bag, without padding.",
    "const Span* spans: The bags of one feature that are adjacent in the output.",
    "const Table* tables",
    "int* claimed",
    "Fault* fault",
    "int id_count",
    "int bag_count",
)
INSPECT = record(
    "InspectArguments",
    *BATCH_FIELDS,
    "of_i64* held_ids",
    "of_i64* held_offsets",
    "int first_id",
    "int first_bag",
)
_SURVEYED = (
    "SpanWork* works",
    "Chunk* chunks",
    "Findings* findings",
    "const int* wanted: If not null, the features whose sample weights get a gradient.",
    "of_u64* repairs: If not null, counts the bad ids and offsets.",
    "int mends: Whether the batch is read by FBGEMM's rules.",
    "int span_count",
)
SURVEY = record(
    "SurveyArguments",
    *BATCH_FIELDS,
    *_SURVEYED,
    "Offset* kept_offsets: If not null, gets a copy.",
    "struct Counters* counters",
    "of_u32 chunk_capacity",
    "int least_chunk",
)
LOOKUP = record(
    "LookupArguments",
    *BATCH_FIELDS,
    *_SURVEYED,
    "const Storage* storage",
    "const float* values: Parameters, then table-wide values.",
    "const of_i64* step",
    "Output* io: The output, or its gradient.",
    "float* weight_grad",
    "Id* kept_ids: If not null, these two get a copy, for backward.",
    "float* kept_weights",
    "float* chunk_sums",
    "int chunk_stride",
    "int first_span",
    "int ignores_length: Whether a sample weight's gradient takes every bag's length for 1.",
)
SORT = record(
    "SortArguments",
    *BATCH_FIELDS,
    "const float* values",
    "const int* first_spans: Of each table.",
    "struct Counters* counters",
    "Extent* extents",
    "Segment* segments",
    "int* progress: Of each table, the jobs that are done.",
    "int* counts: [tile][pass % 2][digit]",
    "Listed* listed",
    "int* starts: [table][pass][digit]",
    "uint2* pairs",
    "uint2* spare_pairs",
    "uint2* scaled",
    "uint2* brackets: If an offset is bad, the positions that each BRACKET bags lie between.",
    "int span_count",
    "int table_count",
    "int tile_size",
    "int checkers: Jobs that look for bad offsets.",
    "of_i64 partial_capacity: In floats.",
    "int team_share: Lookups for each team in a tile of the update.",
    "int passes: The most of any table.",
)
UPDATE = record(
    "UpdateArguments",
    "const Output* gradient",
    "const uint2* pairs: (row, value), sorted.",
    "const uint2* scaled",
    "const Segment* segments",
    "const Table* tables",
    "const Storage* storage",
    "float* values: Parameters, then table-wide values.",
    "of_i64* step: Updates finished, then the one under way.",
    "int* ticket",
    "float* partials",
    "uint2* crossings: For each tile, the row that leaves it and how far that reaches.",
    "of_u64 seed",
    "int first_table",
    "int table_count",
    "int advance: Whether this launch ends a step.",
)
# A pooling that is no weighted sum has longer ones.
_SAVED = record(
    "Saved",
    "float* saved: For each bag, ARRAYS arrays as long as its output.",
    "float* notes: For each position of the batch, NOTES words.",
    "const void* rows: The Storage of the tables themselves.",
)
SAVING = Record(LOOKUP.name, LOOKUP.fields + _SAVED.fields[:2])
POOLED_UPDATE = Record(UPDATE.name, UPDATE.fields + _SAVED.fields)
UNIQUE = record(
    "UniqueArguments",
    "const uint2* pairs",
    "uint2* spare_pairs",
    "const Extent* extents",
    "const Segment* segments",
    "int* counts: Of each tile.",
    "int* counted: Of each table.",
    "of_i64* const* rows",
    "int tile_size",
    "int span_count",
)
_DIRECTORY = record(
    "Directory",
    "of_u64* entries: Of each line, the epoch of its last use above its tag.",
    "of_u8* dirty",
    "of_u32 sets: 0 for a table that is not cached.",
    "of_u32 spares: Lines past the last set.",
    "of_u32 first_tag",
    "int first_bin",
    "int bin_bits: log2 of the rows in a bin.",
)
LAY_OUT = record(
    "LayOutArguments",
    "Span* spans",
    "int* first_spans: Of each table, and one past the last.",
    "const Table* tables",
    "const Feature* features",
    "const of_u32* sizes: [feature][rank]; or null, if every feature has `size` bags.",
    "of_i64 io_offset",
    "int size",
    "int first_bag",
    "int ranks_before: Of the batches that are held before this one.",
    "int ranks",
    "int all_ranks",
    "int table_count",
    "int feature_count",
)
FILL = record(
    "FillArguments",
    "void* to",
    "of_i64 count",
    "of_u64 bits",
    "int size",
    "int table",
    "float scale",
)


def storage_fields(op: ir.Embedding) -> dict[str, ir.Storage]:
    """The table and each state, by the name of its pointer in `storage_record`."""
    names, states = Names(), op.optimizer.states if op.optimizer else ()
    fields = {"w": op.table}
    for number, state in enumerate(states):
        name = names[state.name]  # The cache makes names of its own with these prefixes.
        fields[f"{name}{number}" if name.startswith(("line_", "has_")) else name] = state
    return fields


def line_fields(op: ir.Embedding) -> dict[str, ir.Storage]:
    """The same as a cache holds them. Its pointers have `line_` before these names."""
    return storage_fields(op) | {"w": op.cache}


def storage_record(op: ir.Embedding, cached: bool = False) -> Record:
    """If any table of a group is `cached`, all have the longer record."""
    fields = [Field(f"{c_type(s.dtype)}*", name) for name, s in storage_fields(op).items()]
    if cached:
        fields += [Field(f"{c_type(s.dtype)}*", f"line_{f}") for f, s in line_fields(op).items()]
        fields += _DIRECTORY.fields
    return Record("Storage", tuple(fields))
