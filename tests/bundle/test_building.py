import importlib
import json
import re
import shutil
import struct
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import opforge
from opforge.bundle import builder
from opforge.bundle.usage import Usage, programs_of
from opforge.lowering.source import Source
from opforge.lowering.targets import TARGETS
from opforge.runtime.bundle_file import module_key, open_bundle
from opforge.runtime.choose import choose_device
from opforge.runtime.compilers import toolchain_for
from opforge.runtime.expressions import passes
from opforge.runtime.program_json import body_json, kernel_from, kernel_json, program_from
from tests.hip.machine_code import need_clang
from tests.hip.stand_in import installed

TRAINING = Usage(id_types=[("int64", "int64")], calls=["train"])


def modules_in(folder):
    return json.loads((folder / "manifest.json").read_text())["modules"]


def test_a_subset_is_built_for_two_targets_and_later_builds_add_to_it(build, tmp_path, monkeypatch):
    need_clang()
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builder, "_MOST_THREADS", 0)
    monkeypatch.setenv("COLUMNS", "40")  # A pipe gets whole lines all the same.
    status, out, _ = build("std.quantize_row --vary q_format --target sm_90,gfx942 -j 1")
    assert "with 0 module(s) from the kernel cache" in out
    assert status == 0 and out.startswith("4 variant(s) for sm_90 and gfx942")
    first = modules_in(build.folder)
    assert [module["platform"] for module in first] == ["gfx942"] * 2 + ["sm_90"] * 2
    for module in first:
        data = (build.folder / module["binary"]["file"]).read_bytes()
        assert data[:4] == b"\x7fELF" and module["seconds"] > 0
        assert str(tmp_path).encode() not in data
        assert re.search(rf"{module['binary']['file']} +1 +{len(data):,} +\d+\.\d\d", out)
    assert build("std.quantize_row --set x_format=f16,bf16")[0] == 0
    assert len(open_bundle(build.folder).modules) == 5 == len(list(build.folder.glob("*/*"))) // 2


def test_a_plain_build_is_no_bundle(build):
    assert build("std.quantize_row")[0] == 0
    assert sorted(path.suffix for path in build.folder.iterdir()) == [".cu", ".cubin"]
    with pytest.raises(opforge.BundleError, match=r"no manifest.json. `opforge build --bundle`"):
        opforge.use_bundle(build.folder)
    assert b"quantize_row.op" not in next(build.folder.glob("*.cubin")).read_bytes()


def test_of_a_repeated_flag_a_plain_build_takes_the_last_and_says_so(build):
    status, _, err = build("std.quantize_row --target gfx942 --target sm_90")
    assert status == 0 and "`gfx942,sm_90` builds both" in err
    assert sorted(path.suffix for path in build.folder.iterdir()) == [".cu", ".cubin"]


def test_one_variant_joins_a_bundle_that_is_there(build):
    build("std.quantize_row --target sm_90,")
    assert build("std.quantize_row --set q_format=e5m2")[0] == 0
    assert len(open_bundle(build.folder).modules) == 2 and not list(build.folder.glob("*.cu"))


def test_the_count_comes_first_and_leaves_out_what_rules_refuse(build):
    status, out, _ = build("std.sgd --vary pooling,weighted --calls train --dry-run")
    assert status == 0 and not build.folder.exists()
    assert out.startswith("8 variant(s) for sm_90; the rules refuse 2 other")


def test_variants_share_the_modules_whose_code_is_the_same():
    spec = opforge.load("std.sgd", emulate=True)
    ops = [spec.op(wt="f16", rounding=r) for r in ("nearest", "stochastic")]
    users = {}
    for module in builder.plan_contents(ops, TRAINING).modules:
        users.setdefault(module.source.name, []).append(len(module.variants))
    assert (users["sgd_update"], users["sgd_forward"], users["sort"]) == ([1, 1], [2], [2])


def test_only_remarks_are_left_out_of_a_key():
    def code_key(text):
        return module_key(Source("it", TARGETS["sm_90"], (), text), toolchain_for(TARGETS["sm_90"]))

    code = 'int a;\nasm("x // y");'
    assert code_key(f'// title\n#line 3 "a.op"\n\n  {code}  // why') == code_key(code)
    assert code_key(code.replace("y", "z")) != code_key(code) != code_key(code.replace("a;", "b;"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--all", r"up to \d+,\d{3} variants, and the limit is 5,000"),
        ("std.sgd --vary wt --max-variants 4", "up to 5 variants, and the limit is 4"),
        ("std.sgd --set wt=f32,f64", "`wt` cannot be 'f64'"),
        ("std.sgd --vary poolin", "did you mean `pooling`"),
        ("std.sgd --all --op adam", "has no op `adam`"),
        ("std.sgd --bundle --set pooling=none --set weighted=true", "take no sample weights"),
        ("std.sgd --target sm_90,sm_1", "sm_1"),
        ("std.gemm --target gfx90a,gfx942", "gfx90a cannot run the FP8 GEMM"),
        ("std.sgd --tables 5x5000", r"dim is 5000"),
        ("std.sgd --shape 8x8x8", "no op that is being built takes a --shape"),
        ("std.gemm --tables 5x8", "--tables is for embeddings"),
        ("std.gemm_grouped --shape 8x8x8", "of the form MxNxKxG"),
        ("std.gemm --shape 8x8..16x8", "only M can be a range"),
        (
            "std.quantize_row --max-module-bytes 1k",
            r"over the budget of 1,000 bytes.*\n  quantize_row_quantizer for sm_90, .*q_format",
        ),
    ],
)
def test_a_build_that_is_refused_says_why_and_adds_nothing(build, words, message):
    status, _, err = build(words)
    assert status == 1 and re.search(message, err), err
    assert not list(build.folder.glob("*"))


@pytest.mark.parametrize(
    "words", ["", "std.sgd --tables 5", "std.sgd --tables 5x8:a=1", "std.sgd --id-type int8"]
)
def test_wrong_usage(build, words):
    with pytest.raises(SystemExit, match="2"):
        build(words)


def test_a_range_of_m_covers_every_m_in_it():
    op = opforge.load("std.gemm", emulate=True).op()
    shape = (range(1, 301), range(768, 769), range(512, 513))
    built = [needed.program for needed in programs_of(op, Usage(shapes=[shape]), False)[""]]
    for m in shape[0]:
        assert sum(passes(program, op._inputs_at((m, 768, 512, 1))) for program in built) == 1
    assert len({program.modules for program in built}) > 1


def test_the_manifest_gives_an_embeddings_and_a_gemms_launches_in_numbers():
    ops = [opforge.load(name, emulate=True).op() for name in ("std.sgd", "std.gemm")]
    shape = (range(64, 65), range(256, 257), range(512, 513))
    usage = Usage([[opforge.Table(100, 32)] * 3], batch=64, bag=5, shapes=[shape])
    first = {m.source.name: m.launches for m in builder.plan_contents(ops, usage).modules[::-1]}
    (bags,), (tiles,) = first["sgd_forward"]["bags"], first["gemm_tiles"]["tiles"]
    assert bags["for"] == "tables=3 dim=32 batch=64 bag=5" and bags["grid"] == [3 + 12, 1, 1]
    assert {"id_count": 960, "bag_count": 192, "span_count": 3}.items() <= bags["values"].items()
    assert [launch["values"]["passes"] for launch in first["sort"]["sort"]] == [1]
    assert tiles["for"] == "m=64 n=256 k=512" and tiles["values"]["k"] == 512
    maps = [value for value in tiles["values"].values() if isinstance(value, dict)]
    assert {(64, 512), (256, 512)} <= {tuple(m["shape"]) for m in maps if m["pitch"] == 512}


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", ["swiglu", "gemm_grouped_block", "quantize_tensor", "lamb"])
def test_a_program_comes_back_from_json_as_it_was(name, target):
    op = opforge.load(f"std.{name}", emulate=True, target=target).op()
    for _, program, *_ in programs_of(op, TRAINING, False)[""]:
        kernels = [[kernel_json(*pair) for pair in module.kernels] for module in program.modules]
        body, kernels = json.loads(json.dumps([body_json(program), kernels]))
        modules = [
            replace(module, kernels=tuple(map(kernel_from, own)))
            for module, own in zip(program.modules, kernels, strict=True)
        ]
        assert program_from(body, program.name, program.note, modules) == replace(program, knobs=())


def test_the_tuning_entries_of_each_card_are_built(tmp_path):
    entry = {"op": "sgd", "variant": {}, "target": "sm_90", "ms": 1, "driver": "", "compiler": ""}
    entry |= {"kernel": "", "shape": dict.fromkeys(("tables", "rows", "dim", "batch", "bag"), 128)}
    entries = [entry | {"card": f"card {n}", "schedule": {"threads": n}} for n in (64, 256)]
    (tmp_path / "t.json").write_text(json.dumps({"format": 1, "entries": entries}))
    op = opforge.load("std.sgd", emulate=True, tuning=tmp_path / "t.json").op()
    sources = [module.source for module in builder.plan_contents([op], TRAINING).modules]
    assert {s.kernels[0][1].threads for s in sources if s.name == "sgd_update"} == {64, 256}


def test_another_programs_manifest_is_not_overwritten(build):
    build.folder.mkdir()
    (build.folder / "manifest.json").write_text('{"name": "my app"}')
    status, _, err = build("std.quantize_row --bundle")
    assert status == 1 and "is not one of opforge's" in err
    assert (build.folder / "manifest.json").read_text() == '{"name": "my app"}'


@pytest.mark.parametrize(
    ("spec", "target"), [("std.gemm --shape 16x64x128", "sm_90"), ("std.quantize_row", "gfx942")]
)
def test_source_compiles_by_the_manifests_command_and_has_its_offsets(build, spec, target):
    if target == "gfx942":
        need_clang()
    elif not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    assert build(f"{spec} --bundle --target {target}")[0] == 0
    (module,) = modules_in(build.folder)
    with (build.folder / module["source"]["file"]).open("a") as source:
        record = module["kernels"][0]["arguments"]
        for field in record["fields"]:
            owner, name = record["struct"], field["name"]
            print(f"static_assert(sizeof({owner}::{name}) == {field['bytes']});", file=source)
            offset = f"__builtin_offsetof({owner}, {name})"
            print(f"static_assert({offset} == {field['offset']});", file=source)
    command = module["compile"]
    if target == "gfx942":  # The clang of ziglang has no linker beside it.
        command = [sys.executable, "-m", "ziglang", *command, "-S"]
    subprocess.run([*command, "-o", "plain"], cwd=build.folder, check=True)
    assert module["kernels"][0]["name"].encode() in (build.folder / "plain").read_bytes()


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    with installed("gfx942") if request.param == "stand-in" else nullcontext():
        yield importlib.import_module("cupy")


def test_the_manifest_is_enough_to_launch_a_kernel(build, cupy):
    target = choose_device().target.name
    assert build(f"std.quantize_row --set x_format=f32 --shape 9x64 --target {target}")[0] == 0
    op = opforge.load("std.quantize_row").op(x_format="f32")
    x = cupy.asarray(np.random.default_rng(0).standard_normal((9, 64), np.float32))
    q, s = cupy.asarray(np.zeros(x.shape, np.uint8)), cupy.asarray(np.zeros(9, np.float32))
    expected = op(x)

    (module,) = modules_in(build.folder)
    (kernel,) = module["kernels"]
    (launch,), packed = kernel["launches"], bytearray(kernel["arguments"]["bytes"])
    values = launch["values"] | {"x_": x.data.ptr, "q_": q.data.ptr, "s_": s.data.ptr}
    values["bound_"] = op.parameters["bound"]
    for field in kernel["arguments"]["fields"]:
        code = "<f" if field["type"] == "float" else {4: "<I", 8: "<Q"}[field["bytes"]]
        struct.pack_into(code, packed, field["offset"], values[field["name"]])
    binary = cupy.RawModule(path=str(build.folder / module["binary"]["file"]))
    binary.get_function(kernel["name"])(
        tuple(launch["grid"]),
        (kernel["threads"],),
        (np.frombuffer(bytes(packed), f"V{len(packed)}"),),
        shared_mem=kernel["shared_bytes"],
    )
    for got, want in zip((q, s), expected, strict=True):
        np.testing.assert_array_equal(got.get(), want.get())
