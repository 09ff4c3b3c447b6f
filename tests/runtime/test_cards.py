"""NVIDIA's other cards: their records, and what users stored for the targets that they ran as."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import opforge
from opforge import BundleError, DeviceError, VariantError, cli
from opforge.api.tuned import Tuned
from opforge.dsl.platforms import KIN, VENDOR_OF
from opforge.lowering.gemm.emit import pad_source
from opforge.lowering.targets import TARGETS, nvidia_target
from opforge.runtime import choose, nvrtc
from opforge.runtime.assembly import assembly
from opforge.runtime.compilers import toolchain_for
from opforge.runtime.tuning_file import Entry
from tests.hip import test_formats
from tests.hip.probe import THREADS, launch, probe


def test_the_language_and_the_records_know_the_same_targets():
    assert set(TARGETS) == set(VENDOR_OF)
    assert all(KIN[name] == target.older for name, target in TARGETS.items() if target.older)


@pytest.mark.parametrize(
    ("capability", "name", "platforms"),
    [
        ((7, 5), "sm_75", ("sm_75",)),
        ((8, 6), "sm_86", ("sm_86", "sm_80")),
        ((8, 7), "sm_86", ("sm_86", "sm_80")),
        ((9, 1), "sm_89", ("sm_91",)),  # What is built for sm_90a runs on nothing else.
        ((10, 1), "sm_100", ("sm_100",)),
        ((10, 7), "sm_103", ("sm_103", "sm_100")),
        ((11, 0), "sm_110", ("sm_110",)),
        ((13, 0), "sm_121", ("sm_130",)),
    ],
)
def test_a_card_gets_the_nearest_record(capability, name, platforms):
    target = nvidia_target("card", *capability)
    assert (target.name, toolchain_for(target).platforms) == (name, platforms)


def test_an_earlier_card_is_refused():
    with pytest.raises(DeviceError, match="V100 is sm_70; opforge needs sm_75 or later"):
        nvidia_target("V100", 7, 0)


def test_a_later_card_gets_a_cubin_if_nvrtc_knows_it_and_else_ptx():
    def loaded(successor):
        return nvrtc.loadable(pad_source(replace(TARGETS["sm_89"], successor=successor)))

    assert loaded("sm_120").path.read_bytes().startswith(b"\x7fELF")
    assert re.search(r"^\.target sm_89$", loaded("sm_990").path.read_text(), re.MULTILINE)


@pytest.fixture
def card(monkeypatch):
    """Makes this a machine with an NVIDIA card of some capability, which can only be chosen."""

    def install(major, minor):
        said = {"major": major, "minor": minor}
        runtime = SimpleNamespace(is_hip=False, getDevice=int, getDeviceProperties=lambda _: said)

        def gpu(index):
            return SimpleNamespace(name="X1", gpu=index, target=nvidia_target("X1", major, minor))

        monkeypatch.setitem(
            sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
        )
        monkeypatch.setitem(sys.modules, "opforge.runtime.nvidia", SimpleNamespace(NvidiaGpu=gpu))
        monkeypatch.setattr(choose, "why_no_gpu", lambda: None)
        monkeypatch.setattr(choose, "_gpu", choose._gpu.__wrapped__)
        choose._announce.cache_clear()

    return install


def test_a_later_card_is_told_once_whose_kernels_it_gets(card, capsys):
    card(13, 0)
    assert choose.choose_device().target == choose.choose_device("sm_121").target
    assert capsys.readouterr().err.count("X1 is sm_130, which this release does not know") == 1
    with pytest.raises(DeviceError, match="cannot run sm_120"):
        choose.choose_device("sm_120")


def test_a_card_still_runs_the_older_target_when_that_is_named(card):
    card(8, 6)
    assert [choose.choose_device(name).target.name for name in (None, "sm_80")] == [
        "sm_86",
        "sm_80",
    ]
    with pytest.raises(DeviceError, match="X1 is sm_86 and cannot run sm_89"):
        choose.choose_device("sm_89")


def test_on_covers_kin_unless_they_are_named():
    older = [name for name in VENDOR_OF if name not in (*KIN, "sm_80")]
    spec = "".join(f"on {name} type t = f32\n" for name in older)
    spec += "on sm_80 type t = f16\non sm_75 type t = bf16\nembedding e { table w[d]: t }"
    dtypes = {
        name: opforge.loads(spec, target=name).op()._described.table.dtype.name
        for name in ("sm_75", "sm_80", "sm_86", "sm_89", "sm_110")
    }
    assert [*dtypes.values()] == ["bf16", "f16", "f16", "f32", "f32"]


def test_a_bundle_of_the_older_target_serves_and_not_the_reverse(tmp_path):
    def quantize(built, target):
        options = ["--set", "x_format=f32", "--target", built, "--emulate"]
        folder = str(tmp_path / built)
        assert (
            cli.main(["build", "std.quantize_row", *options, "--shape", "1x64", "-o", folder]) == 0
        )
        opforge.use_bundle(folder, compile=False)
        op = opforge.load("std.quantize_row", target=target, emulate=True).op(x_format="f32")
        return op(np.full((1, 64), 896, np.float32))[1]

    try:
        assert quantize("sm_80", "sm_86") == 2
        with pytest.raises(BundleError, match=r"built for sm_86-emulated.*runs on sm_80"):
            quantize("sm_86", "sm_80")
    finally:
        opforge.use_bundle()


def test_tuning_entries_of_the_older_target_apply_after_the_cards_own():
    op, shape = (
        opforge.load("std.gemm", target="sm_86", emulate=True).op(),
        dict.fromkeys("mnk", 64),
    )
    entries = [
        Entry("gemm", {}, name, "A10", shape, {"tile_m": 64}, 1, "", "", "")
        for name in ("sm_89", "sm_80", "sm_86")
    ]
    found = Tuned(None, tuple(entries)).of(op._ir, op._device)
    assert [entry.target for entry in found] == ["sm_86", "sm_80"]


@pytest.mark.parametrize(
    ("spec", "variant"), [("std.sgd", {"wt": "f16"}), ("std.quantize_row", {})]
)
def test_turing_builds_embeddings_and_quantizers(spec, variant):
    op = opforge.load(spec, target="sm_75").op(**variant)
    for source in op._sources(op._described, TARGETS["sm_75"]):
        assert "warning" not in nvrtc.compile_source(source).log


def test_turing_has_every_conversion_and_no_gemm():
    assert nvrtc.compile_source(test_formats.conversions(TARGETS["sm_75"])).path.stat().st_size
    with pytest.raises(VariantError, match=r"sm_75 cannot run the FP8 GEMM gemm: .* cp.async"):
        opforge.load("std.gemm").op().source("sm_75")


@pytest.mark.parametrize("name", ["sm_86", "sm_89", "sm_100", "sm_103", "sm_110", "sm_121"])
def test_a_record_tells_what_the_gemms_machine_code_multiplies(name):
    text = """gemm g { input a[m, k], w[n, k]: e4m3; output y[m, n]: f32
                       y[m, n] = sum(k: a[m, k] * w[n, k]) }
              schedule g { tune tile_m in {64}; tune tile_n in {16}; tune stages in {2} }"""
    op, target = opforge.loads(text, target=name).op(), TARGETS[name]
    (source,) = op._sources(op._described, target)
    found = {kind for line in assembly(source) for kind in re.findall(r"\b\wMMA\b", line.text)}
    assert found == {"QMMA" if target.has_fp8_mma else "HMMA"}


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_turings_source_on_a_later_card(monkeypatch):
    """The emulator replaces these functions, so only a card runs them."""
    here = choose.choose_device(emulate=False)
    turing = replace(TARGETS["sm_75"], successor=here.target.name)
    monkeypatch.setitem(TARGETS, "sm_75", turing)
    device = type(here)(here.gpu)
    device.target = turing
    for which in range(4):
        test_formats.test_every_code_widens_and_every_midpoint_rounds(device, which)
    x = np.resize(np.array([1, np.nan, -2, np.inf, -np.inf], np.float32), THREADS)
    body = "y[i] = of_max(x[i], x[i ^ 1]), y[n + i] = of_min(x[i], x[i ^ 1]);"
    got = launch(device, probe("sm_75", "float", "float", extremes=body), "extremes", x, x.dtype, 2)
    other = x[np.arange(THREADS) ^ 1]
    np.testing.assert_array_equal(got, [np.maximum(x, other), np.minimum(x, other)])
