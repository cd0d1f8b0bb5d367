"""The measures of machine code, on small listings whose answers can be worked out by hand."""

import pytest

from torch_fp8.devices import Kernel
from torch_fp8.machine_code import bank_conflicts, issue_model, measures
from torch_fp8.machine_code.chips import chip_of
from torch_fp8.machine_code.flow import Flow
from torch_fp8.machine_code.instructions import parse

MI300 = chip_of("gfx942")
MFMA = "v_mfma_f32_16x16x32_fp8_fp8 v[8:11], v[2:3], v[4:5], v[8:11]"  # 16 cycles
READ = "ds_read_b128 v[2:5], v1"
LOAD = "global_load_dwordx4 v[2:5], v1, s[0:1]"
STORE = "global_store_dwordx4 v1, v[2:5], s[0:1]"


def program(*lines):
    """Each instruction takes one word, so a branch counts the lines that it skips."""
    return parse("".join(f"\t{line} // {4 * i:012X}: 0\n" for i, line in enumerate(lines)))


def back(lines):
    return f"s_cbranch_scc1 {-(lines + 1) & 0xFFFF}"


@pytest.mark.parametrize(
    ("target", "lines", "waves", "expected"),
    [
        ("gfx942", [MFMA], 4, 1),
        ("gfx942", [MFMA], 2, 1 / 2),  # Two SIMDs have no wave.
        ("gfx942", [MFMA, *["v_fmac_f32_e32 v1, v2, v3"] * 3], 4, 1),
        ("gfx942", [MFMA, *["v_fmac_f32_e32 v1, v2, v3"] * 7], 4, 16 / 32),
        ("gfx942", [MFMA, "v_pk_fma_f32 v[0:1], v[2:3], v[2:3], v[0:1]"], 4, 16 / 20),
        ("gfx942", [MFMA, READ], 4, 16 / 32),  # LDS serves four waves, in 8 cycles each.
        ("gfx942", [LOAD, "s_waitcnt vmcnt(0)", MFMA], 4, 16 / (16 + 600 + 4)),
        ("gfx1201", ["v_wmma_f32_16x16x16_fp8_fp8 v[0:7]", "v_mov_b32_e32 v9, 0"], 4, 8 / 9),
    ],
)
def test_busy(target, lines, waves, expected):
    busy = issue_model.busy(program(*lines * 20), chip_of(target), waves, 1, 600)
    assert busy == pytest.approx(expected, rel=0.02)


def test_a_second_block_hides_a_stall():
    lap = program(LOAD, "s_waitcnt vmcnt(0)", *[MFMA] * 10, "s_barrier")
    alone, together = (issue_model.busy(lap, MI300, 4, blocks, 500) for blocks in (1, 2))
    assert alone == pytest.approx(160 / (160 + 4 * 16 + 500), rel=0.02)
    assert together == pytest.approx(2 * alone, rel=0.05)


@pytest.mark.parametrize(
    ("address", "access", "cycles"),
    [
        (["v_lshlrev_b32_e32 v1, 4, v0"], READ, 0),
        # Rows of 128 bytes put all eight lanes of each of eight phases in one bank.
        (["v_lshlrev_b32_e32 v1, 7, v0"], READ, 8 * 7),
        (["s_movk_i32 s4, 0x90", "v_mad_u32_u24 v1, v0, s4, s9"], READ, 0),
        (["v_mov_b32_e32 v1, 64"], READ, 0),  # A broadcast.
        # 16 lanes of a phase read the low halves of 16 vectors, which lie in 8 places. Twice.
        (["v_lshlrev_b32_e32 v1, 4, v0"], "ds_read2st64_b64 v[2:5], v1 offset1:4", 2 * 4),
        (["v_lshlrev_b32_e32 v1, 3, v0"], "ds_write_b32 v1, v2 offset:16", 2),
        # How the compiler takes a small remainder: lanes 0 to 31 keep their index.
        (
            [
                "v_subrev_co_u32_e32 v1, vcc, 32, v0",
                "v_cndmask_b32_e32 v1, v1, v0, vcc",
                "v_lshlrev_b32_e32 v1, 7, v1",
            ],
            READ,
            8 * 7,
        ),
        (["v_cmp_gt_u32_e32 vcc, v9, v0", "v_cndmask_b32_e32 v1, 0, v0, vcc"], READ, None),
        (["v_lshlrev_b32_e32 v1, 4, v0", "global_load_dword v1, v0, s[0:1]"], READ, None),
    ],
)
def test_bank_conflicts(address, access, cycles):
    assert bank_conflicts.conflict_cycles(program(*address), program(access), MI300) == cycles


def test_the_main_loop_is_the_one_with_most_multiplies():
    flow = Flow(program(MFMA, back(1), MFMA, READ, MFMA, back(3), MFMA, "s_endpgm"))
    assert flow.lap(flow.main_loop()) == [2, 3, 4, 5]


def test_a_loop_that_branches_on_its_problem_has_no_lap():
    flow = Flow(program("s_nop 0", MFMA, "s_cbranch_scc0 1", READ, back(3), "s_endpgm"))
    assert flow.main_loop() == {1, 2, 3, 4} and flow.lap(flow.main_loop()) == []


def test_a_whole_kernel():
    start = [
        *["s_load_dword s4, s[0:1], 0x0", "s_load_dword s5, s[0:1], 0x4", "s_waitcnt lgkmcnt(0)"],
        *["s_load_dword s6, s[0:1], 0x8", "s_waitcnt lgkmcnt(0)", "v_lshlrev_b32_e32 v1, 7, v0"],
        *["global_load_dword v8, v0, s[0:1]"] * 2,
        *["s_waitcnt vmcnt(1)", "global_load_dwordx4 v[2:5], v0, s[0:1]"],
    ]
    loop = [READ, *[MFMA] * 32, back(33)]
    # The shorter way is fp16's. A wave with work does not skip the stores of the longer.
    end = ["s_cbranch_scc0 2", "s_nop 0", "global_load_dword v7, v0, s[0:1]"]  # A scale.
    end += ["s_cbranch_scc0 3", STORE, STORE, "s_endpgm"]
    end += ["s_cbranch_execz 3", STORE, "s_waitcnt vmcnt(0)", STORE, "s_endpgm"]
    kernel = Kernel("gemm", "", (64, 64, 128), 256, 0)
    # Four waves make the tile's products in 512 cycles.
    assert measures.macs_per_cycle(program(*start, *loop, *end), kernel, 1, MI300) == pytest.approx(
        1024, rel=0.01
    )
    assert measures.measure(program(*start, *loop, *end), kernel, 1, MI300) == measures.Measures(
        busy=1,
        lds_load=4 * (8 + 56) / 512,
        lds_conflict_cycles=56,
        instructions_per_output=round(9 / 16, 2),
        waiting_stores=1,
        scalar_trips=2,
        vector_trips=1,
    )


@pytest.mark.parametrize(
    ("barrier", "wait", "expected"),
    [
        ("s_barrier", "s_waitcnt lgkmcnt(0)", set()),
        ("s_barrier", "s_waitcnt lgkmcnt(1)", {1}),
        ("s_barrier", "s_waitcnt vmcnt(0)", {1}),
        ("s_barrier_signal -1", "s_wait_loadcnt_dscnt 0x200", set()),
        ("s_barrier_signal -1", "s_wait_kmcnt 0x0", {1}),
        ("s_barrier_signal -1", "s_wait_alu depctr_sa_sdst(0)", {1}),
    ],
)
def test_a_barrier_at_the_head_of_a_loop_that_writes_lds(barrier, wait, expected):
    loop = program(wait, barrier, "ds_write_b32 v1, v2", back(3), "s_endpgm")
    assert Flow(loop).early_barriers() == expected
