"""`opforge doctor --check`, and the advice to run it."""

import re
from dataclasses import asdict

import pytest

from opforge.api.quantizer import QuantizerOp
from opforge.inspection import checkup
from opforge.lowering.gemm.plan import plan
from opforge.lowering.gemm.sizes import Sizes
from opforge.runtime import choose
from tests.hip.stand_in import installed


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        monkeypatch.setattr(checkup, "CASES", {name: checkup.CASES[name] for name in names})

    return keep


def test_a_report_names_the_card_and_what_it_lacks(cli, only):
    only("quantizer, tensor", "conversion to FNUZ", "GEMM, batched")
    with installed("gfx90a"):
        status, out, err = cli("doctor", "--check")
    assert (status, err) == (0, "") and "AMD stand-in (gfx90a), 2 processors\ndriver HIP 7.0" in out
    assert re.search(r"\nGEMM, batched +skipped +its matrix cores have no FP8", out)
    assert out.startswith("```text\n") and out.endswith("\n2 ok, 1 skipped\n```\n")


def test_a_wrong_result_or_an_error_fails_and_the_rest_still_run(cli, only, monkeypatch):
    def refuse(*_):
        raise RuntimeError("the driver said no")

    only("quantizer, rows", "sparse gradients", "conversion to FNUZ")
    monkeypatch.setattr(QuantizerOp, "_run", lambda *_, **__: None)
    monkeypatch.setattr(checkup.EmbeddingOp, "tables", lambda *_, **__: refuse())
    status, out, _ = cli("doctor", "--check", "--emulate")
    assert status == 1 and re.search(r"rows +FAILED +q is wrong in 49,200 of 49,200 values", out)
    assert "FAILED   RuntimeError\n    the driver said no\n" in out and "2 FAILED, 1 skipped" in out


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_each_case_has_its_variant_and_a_borrowed_schedule_is_legal_at_its_sizes(target):
    device = choose.choose_device(target, emulate=True)
    for case in (case for case in checkup.CASES.values() if hasattr(case, "spec")):
        op = checkup._op(device, case.spec, case.variant)
        if wanted := getattr(case, "scheduled_for", None):
            tiling = plan(op._ir, device.target, wanted).layouts[0].tiling
            pinned = op.with_schedule(**asdict(tiling))._ir
            assert plan(pinned, device.target, Sizes(**case.sizes)).layouts[0].tiling == tiling


def test_the_emulator_is_never_taken_for_the_card(cli, monkeypatch):
    monkeypatch.setattr(choose, "why_no_gpu", lambda: "there is none")
    status, out, err = cli("doctor", "--check")
    assert status and not out and "a GPU is needed, but there is none" in err
    assert "go with --check" in cli("doctor", "--emulate")[2]


def test_the_first_use_of_an_untried_architecture_points_to_it(tmp_path, monkeypatch, capsys):
    def advised(arch):
        choose._announce.cache_clear()  # As in a new process.
        with installed(arch):
            choose.choose_device()
        return f"never run on a card of {arch}; `opforge doctor --check`" in capsys.readouterr().err

    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    assert [advised(arch) for arch in ("gfx942", "gfx942", "gfx950")] == [True, False, True]
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "file"))  # It cannot remember.
    assert advised("gfx942")


@pytest.mark.gpu
def test_every_case_on_the_gpu(cli):
    status, out, _ = cli("doctor", "--check")
    assert status == 0 and "quantizer, rows               ok" in out, out
