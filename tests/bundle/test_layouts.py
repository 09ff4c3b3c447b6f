"""What stored programs rely on must not change unless its number in `LAYOUTS` does."""

import hashlib

import pytest

import opforge
from opforge.lowering.embedding import hooks, layout, pools, programs, records
from opforge.lowering.embedding.cache import TALLY
from opforge.lowering.embedding.plan import TableShape, plan_group
from opforge.lowering.embedding.sources import BatchTypes
from opforge.lowering.embedding.tuning import Tuning
from opforge.lowering.gemm.spare_rows import SIZE_FAULT
from opforge.lowering.program import input_names
from opforge.lowering.revisions import LAYOUTS
from opforge.lowering.targets import TARGETS
from opforge.runtime.expressions import FUNCTIONS
from tests.bundle.specs import EMBEDDING, GEMM, HELPERS, QUANTIZER

# If one fails, raise the family's number and add a line. Never change a line of a release.
KNOWN = {
    ("embedding", 1): "ceff70b625a4",
    ("embedding", 2): "ceff70b625a4",
    ("embedding", 3): "c4a54243d2a5",
    ("embedding", 4): "0366d082cbdc",
    ("embedding", 5): "0366d082cbdc",
    ("embedding", 6): "ea34cf16010d",
    ("embedding", 7): "dd640f51652f",
    ("embedding", 8): "48852ec010de",
    ("gemm", 1): "8ccebd7a56f4",
    ("clear_batch", 1): "762e15fd6d00",
    ("quantizer", 1): "79a0823c9a21",
}
TUNING = Tuning(
    **{"threads": 128, "per_lane": 8, "vector_bytes": 16, "team_share": 32, "least_tiles": 4096},
    **{"most_tile": 512, "lookup_threads": 64, "sort_items": 16},
    least_sort_tiles=128,
)
SHAPES = (
    TableShape(10**6, 128),
    TableShape(70, 6, padding_id=3),
    TableShape(10**8, 64, placement="cached"),
    TableShape(5000, 4096, trained=False, placement="host"),
    TableShape(300, 20, placement="cached"),
)


def op_of(text):
    return opforge.loads(text.replace("import helpers (damp)", HELPERS), emulate=True).op()._ir


def fields(*structs):
    return [[(f.layout, f.name) for f in struct.fields] for struct in structs]


def embedding():
    op = op_of(EMBEDDING)
    plan = plan_group(op, TARGETS["sm_90"], SHAPES, (0, 1, 2, 2, 3, 4), TUNING)
    batch, cache = (
        layout.lay_out(plan, [7, layout.RankSizes.of([(1, 2)] * 6)]),
        pools.plan_cache(plan, 10**6),
    )
    sort = programs.program(plan, "sort", BatchTypes(plan.io_align))
    shared = ("TABLE", "SPAN", "FEATURE", "FAULT", "EXTENT", "SEGMENT")
    return [
        fields(
            *(getattr(records, name) for name in shared), TALLY, records.storage_record(op, True)
        ),
        [records.TABLE.pack(vars(table)) for table in plan.tables],
        (batch, [records.FEATURE.pack(vars(feature)) for feature in plan.features]),
        [(pool.slots, pool.sets, pool.spares, pool.line_bytes) for pool in cache.pools],
        (cache.first_tags, cache.bins, pools.WAYS, pools.COUNTS_BYTES),
        (programs.form(plan), sorted(programs.constants(plan).items()), hooks.value_slots(op)),
        sorted((name, sorted(job.inputs)) for name, job in programs.JOBS.items()),
        (sort.values, sort.scratch),
    ]


def names_of(text):
    return list(input_names(op_of(text)).values())


FACTS = {
    "embedding": embedding,
    "gemm": lambda: (fields(SIZE_FAULT), names_of(GEMM)),
    "clear_batch": lambda: fields(SIZE_FAULT),
    "quantizer": lambda: names_of(QUANTIZER),
}


@pytest.mark.parametrize("family", FACTS)
def test_a_layout_changes_only_with_its_number(family):
    found = hashlib.sha256(repr(FACTS[family]()).encode()).hexdigest()[:12]
    assert KNOWN.get((family, LAYOUTS[family])) == found


def test_the_functions_of_stored_expressions_keep_their_meaning():
    ceil, capacity, last_wave = (FUNCTIONS[name] for name in ("ceil", "capacity", "last_wave"))
    assert {"min", "max", "round", "tensor_map"} < FUNCTIONS.keys()
    assert (ceil(9, 4), capacity(1000), capacity(33)) == (3, 1024, 34)
    assert [tuple(last_wave(tiles, 132, 64, 4)) for tiles in (20, 140, 264)] == [
        (0, 20, 3, 14, 22),
        (132, 8, 3, 14, 22),
        (264, 0, 0, 0, 64),
    ]
