"""The prelude's operations across lanes: their results, and the instructions that they become."""

import numpy as np
import pytest

from tests.hip.machine_code import machine_code
from tests.hip.probe import AMD, THREADS, launch, probe

N = 2 * THREADS
INDEX = np.arange(N)


def powers(wave):
    return [1 << bit for bit in range(wave.bit_length())]


def rows(expressions):
    return "\n".join(f"y[{row} * n + i] = {text};" for row, text in enumerate(expressions))


def test_values_of_64_bits_reach_the_right_lanes(device):
    wave = device.target.wave
    x = np.random.default_rng(0).integers(0, 2**64, N, np.uint64)
    lane, first, odd = INDEX % wave, INDEX // wave * wave, (x & 1).astype(int).reshape(-1, wave)
    ballot = np.repeat((odd.astype(np.uint64) << lane[:wave].astype(np.uint64)).sum(1), wave)
    cases = {f"of_swap<{m}>(x[i])": x[INDEX ^ m] for m in powers(wave // 2)} | {
        "of_shuffle(x[i], (i * 7 + 3) % OF_WAVE)": x[first + (INDEX * 7 + 3) % wave],
        "of_shuffle_xor(x[i], 21)": x[INDEX ^ 21],
        "of_shuffle_up(x[i], 5)": x[np.where(lane < 5, INDEX, INDEX - 5)],
        "of_lane_value(x[i], OF_WAVE - 3)": x[first + wave - 3],
        "*of_lane_value(x + i, 2)": x[first + 2],
        "*of_uniform(x + i / OF_WAVE)": x[INDEX // wave],
        "of_ballot(x[i] & 1)": ballot,
        "of_count(of_ballot(x[i] & 1))": np.repeat(odd.sum(1), wave),
        "of_lanes_before(of_ballot(x[i] & 1))": (odd.cumsum(1) - odd).ravel(),
        "of_lanes_agreeing(x[i] & 1)": np.where(x & 1, ballot, ballot ^ np.uint64(2**wave - 1)),
        "__syncthreads_or(i == 100) != 0": INDEX < THREADS,
        "__syncthreads_or(i == 128) != 0": INDEX >= THREADS,
        "gridDim.x": np.full(N, 2),
    }
    source = probe(device.target.name, "of_u64", "of_u64", moves=rows(cases))
    got = launch(device, source, "moves", x, np.uint64, len(cases))
    for (text, want), row in zip(cases.items(), got, strict=True):
        np.testing.assert_array_equal(row, want, text)


def test_every_lane_of_a_group_gets_the_same_sum_added_neighbours_first(device):
    x = np.random.default_rng(1).standard_normal(N).astype(np.float32)
    x[77] = np.nan
    joins = {"of_plus": np.add, "of_greatest": np.maximum, "of_least": np.minimum}
    cases = {}
    for name, join in joins.items():
        want = x
        for lanes in powers(device.target.wave):
            cases[f"of_reduce<{lanes}>(x[i], {name}())"] = np.repeat(want, lanes)
            want = join(want[::2], want[1::2])
    source = probe(device.target.name, "float", "float", joins=rows(cases))
    got = launch(device, source, "joins", x, np.float32, len(cases))
    for (text, want), row in zip(cases.items(), got, strict=True):
        np.testing.assert_array_equal(row, want, text)


def instructions(target):
    return probe(
        target,
        "float",
        "float",
        whole="y[i] = of_reduce<64>(x[i], of_plus());",
        halves="y[i] = of_reduce<32>(x[i], of_plus());",
        near=rows(f"of_swap<{m}>(x[i])" for m in (1, 2, 4, 8)),
        far=rows(f"of_swap<{m}>(x[i])" for m in (16, 32)),
        scalar="y[i] = of_read(of_uniform(x + i / 64)) + of_lanes_before(of_ballot(x[i] > 0));",
        wide="""of_store<OF_ONCE>(y + 4 * i, of_load<4, OF_ONCE>(of_advance(x, i, n)));
                    of_store(y + n + 4 * i, of_load<4, OF_CONSTANT>(x + 4 * i));""",
    )


@pytest.mark.parametrize("target", AMD)
def test_the_instructions(target):
    code = machine_code(instructions(target))
    swaps = target == "gfx950"
    assert all(kernel.lds == kernel.scratch == 0 for kernel in code.values())
    assert code["whole"].count("v_add_f32_dpp") == 6 and not code["whole"].count("ds_")
    assert code["halves"].count("v_permlane16_swap" if swaps else "ds_swizzle") == 1
    assert code["near"].count("v_mov_b32_dpp") == 5 and not code["near"].count("ds_")
    assert code["far"].count("v_permlane" if swaps else "ds_swizzle|ds_bpermute") == 2
    assert code["scalar"].count("v_readfirstlane") and code["scalar"].count("v_mbcnt") == 2
    assert code["scalar"].count("global_load") == 1
    assert code["wide"].count("global_") == code["wide"].count(r"global_\w+_dwordx4") == 4
    assert code["wide"].count(r"global_.* (nt|slc)\b") == 2
