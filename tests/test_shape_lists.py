"""A list is read whole, or the line that is not is named."""

import re
from collections import Counter

import pytest
from growth import grows_in_step
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_fp8.tuning import shape_lists, workloads
from torch_fp8.tuning.problem import Problem

OCP, FNUZ = Problem(1, 1, 1), Problem(1, 1, 1, "e4m3fnuz", "e4m3fnuz")
BOTH = [Problem(16, 4096, 512), Problem(32, 1024, 4096)]
CALL = "hipblaslt-bench --api_method c -m 4096 -n 16 -k 512 --transA T --scaleA 2 --scaleB 2 "
CALL += "--a_type f8_r --b_type f8_r --d_type bf16_r"
TUNABLE = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,"
TUNABLE += "tn_1024_32_4096_ld_4096_4096_1024_rw_1_bias_None"


def read(text, template=OCP, name=""):
    return list(shape_lists.read(text.split("\n"), template, name))


@pytest.mark.parametrize(
    "text",
    [
        "16x4096x512\n32x1024x4096  # k_proj",
        "16x4096x512#q, 1x2x3\n# 7x8x9\n32 * 1024 * 4096 # from GemmTunableOp_Half_TN",
        "16x4096x512, 32x1024x4096",
        "Llama 8x7B\n- `16x4096x512`\n2. 32x1024x4096",
        "\ufeff16x4096x512\n\ufeff32x1024x4096",
        "op,M,N,K\nmean,16,4096,512\nsum,32,1024,4096",
        "op,M,N,K\ntotal,16,4096,512\nas in TunableOp,32,1024,4096\nTotal,,5120,",
        'M,N,K\n---,---,---\n16,"4,096",512\n32,1\xa0024,4096',
        'op,M,N,K,note,a,b,c,d\nq,16,4096,512,"two\nlines",7,8,9,1\nk,32,1024,4096,,,,,',
        'op;M;note;N;K\n"q\nproj";16;;4096;512\nk;32;"a\n\nb";1024;4096',
        'M,N,K,note\n16,4096,512,"\n32,1024,4096,"',
        'M,N,K,note\n16,4096,512,"never closed\n32,1024,4096',
        "#,M,N,K\n1,16,4096,512\n2,32,1024,4096",
        "op,M,N,K\nlayer #1,16,4096,512\nlayer #2,32,1024,4096",
        "op,M,N,K\n#1,16,4096,512\n #2 (k),32,1024,4096",
        'op;M;N;K;note\n#1;16;4096;512;"two\nlines"\n"#k";32;1024;4096',
        "op M N K\n#1 16 4096 512\n#2 is the larger\n#2 32 1024 4096",
        "op | M | N | K\n#1 | 16 | 4096 | 512\n| #k | 32 | 1024 | 4096 |",
        "M,N,K\n#1,2,3\n16,4096,512\n# 4,5,6\n32,1024,4096",
        "op,M,N,K\n# For batches of 1, 16, and more\nq,16,4096,512\nk,32,1024,4096",
        f"{CALL}\nop,M,N,K\n#1,32,1024,4096",
        "M,N,K # sizes\n16,4096,512 # q, k\nAttention,,\n32,1024,4096,a note",
        "Sizes in m n k order\n16x4096x512\n32x1024x4096",
        "M   N     K\n16  4096  512 # q\n32\t1024  4096\nThat is all.",
        "# Shapes\n\n| op | **M** | N | K |\n|---|--:|:-:|---|\n| a\\|b | 16 | 4096 | `512` |\n"
        "| sum | 32 | 1024 | 4096 |\n\nMeasured on 2026-01-05, by us.",
        "M | N | K\n--- | --- | ---\n| 16 | 4096 | 512 |\n32 | 1024 | 4096",
        f"{CALL}\n{TUNABLE}",
        f"[worker #3] {CALL} {TUNABLE}",
        f"M,N,K\n16,4096,512\n{TUNABLE}",
        "M,N,K,kernel\n16,4096,512,GemmTunableOp_Half_TN\n32,1024,4096,ours",
    ],
)
def test_every_problem_is_read(text, caplog):
    assert read(text) == BOTH and not caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M,N,K\n16,4,096,4,096", "it has 5 cells, but the header has 3"),
        ("M,N,K,op\n16,7,168,512,q", "it has 5 cells, but the header has 4"),
        ("M,N,K,op,us\n16,4,096,4,096", "'4,096' is two cells"),
        ("M N K\n16 7 168 512", "it has 4 cells"),
        ("M;N;K\n16;4,000;512", "N is '4,000'"),
        ("M,N,K\n16,4096", "K is ''"),
        ("M,N,K\n16,,", "N is ''"),
        ("M,N,K\n16 4096 512", "does not fit the header"),
        ("op,M,N,K\nsum,16,4O96,512", "N is '4O96'"),
        ("op,M,N,K\n#1,16,4O96,512", "N is '4O96'"),
        ("op,M,N,K\n#1,16,4096", "K is ''"),
        ("B,M,N,K\ntwo,16,4096,512", "B is 'two'"),
        ("M,N,K,w_scale_block\n1,2,3,7x7", "w_scale_block is '7x7'"),
        ("\nM,N,K,m", "names one of M, N and K twice"),
        *(
            (f"1x2x3\n{line}", "is not MxNxK")
            for line in [
                "k_proj: 32x1024x4096",
                "32x1024x4096 bf16",
                "2x32x1024x4096",
                "16x4,096x4,096",
                "16x4O96x512",
                "16x4096xK",
                "16x4096 # q",
                "16 4096 512",
                "(16, 4096, 512)",
                "M=16, N=4096, K=512",
                "M = 16 N = 4096 K = 512",
                "n,4096,m,16,k,512",
            ]
        ),
        ("\n" + CALL.replace("--scaleA 2", "--scaleA 5"), "the scale mode is '5'"),
        ("\n" + CALL.replace("-k 512", ""), "needs -m, -n and -k"),
    ],
)
def test_an_error_names_the_line(text, cause):
    with pytest.raises(ValueError, match=f"^line 2: .*{re.escape(cause)}"):
        read(text)


@pytest.mark.parametrize(
    ("noise", "is_reported"),
    [
        ("1, 2, 3", True),
        ("resized to 3x224x224", True),
        (CALL[:70], True),
        ("no result for ScaledGemmTunableOp_Float8_e4m3fn", True),
        ("token k " * 30_000, False),
        ("the order is m n k\nready in 12 s", False),
        ("m n k m n k", False),
        ("m, n, k\nready", False),
        ("[0]:transA,transB,m,n,k,a_type\nT,N,64,8,32,bf16_r", False),
        ("Cijk_Alik_MT128x192x128 chosen by hipblaslt-bench", False),
        (TUNABLE.replace("Float8_e4m3fn", "unknown"), True),
        (CALL.replace("f8_r", "f16_r"), False),
        (CALL.replace("f8_r", "f4_r"), True),
        (CALL.replace("--a_type f8_r", "--a_type f9_r"), True),
        (CALL.replace("--a_type f8_r", "--a_type f32_r"), True),
        (CALL.replace("f8_r", "i8_r").replace("bf16_r", "i8_r"), True),
        (CALL[20:70], True),
        (CALL[70:], True),
        ("gemm with m = 16 n = 64 k = 32", True),
        (TUNABLE[10:], True),
        ("[0]:transA,transB,m,n,k,a_type\nT,N,64,8,32,f8_r", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_log_gives_its_problems_whatever_else_it_holds(noise, is_reported, caplog):
    assert read(f"{noise}\n{CALL}\n{noise}\n{TUNABLE}", name="server.log") == BOTH
    assert ("server.log: passed over line " in caplog.text) == is_reported


def test_the_warning_names_each_line(caplog):
    assert read("\n".join([CALL[:70], CALL, *[CALL[70:]] * 22])) == BOTH[:1]
    assert re.search(r"line 1: .* \(and 22 more, at line 3, 4, .*, 22, \.\.\.\)", caplog.text)


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("--a_type i8_r --b_type i8_r --d_type f16_r", ("int8", "int8", "fp16", "row")),
        (
            "--a_type i8_r --b_type i8_r --d_type i32_r --scaleA 0 --scaleB 0",
            ("int8", "int8", "int32", "tensor"),
        ),
        ("--b_type bf16_r", ("bf16", "e4m3fn", "bf16", "row")),
    ],
)
def test_hipblaslts_int8_and_mixed_types(flags, kind, caplog):
    assert read(f"{CALL} {flags}") == [Problem(16, 4096, 512, *kind)] and not caplog.text


def test_a_log_may_begin_with_json_and_hold_any_bytes(tmp_path):
    (path := tmp_path / "log").write_bytes(b'{"level": "info"}\n\xff\xfe\0\n' + TUNABLE.encode())
    assert workloads.read(str(path), OCP) == Counter(BOTH[1:])


@pytest.mark.parametrize("line", ["Mx4096x4096", "batch x 4096 x 4096", "q_proj 16x4096"])
def test_a_part_of_a_shape_is_reported(line, caplog):
    assert read(f"Mixtral 8x7B\n16x4096x512\n{line}\n32x1024x4096") == BOTH
    assert "passed over line 3" in caplog.text


@pytest.mark.parametrize("line", ["Total,48,5120,4608", "16 by 4096 by 512"])
def test_a_doubtful_line_of_a_list_is_reported(line, caplog):
    assert read(f"op,M,N,K\nq,16,4096,512\nk,32,1024,4096\n{line}") == BOTH
    assert "passed over line 4" in caplog.text


@pytest.mark.parametrize(
    ("column", "cell"), [("op", "#q"), ("op", "# 1"), ("op", "#"), ("B", "#4")]
)
def test_a_row_that_may_be_a_comment_is_reported(column, cell, caplog):
    assert read(f"{column},M,N,K\n{cell},1,2,3\n1,16,4096,512") == BOTH[:1]
    assert "passed over line 2: its # makes it a comment" in caplog.text


def test_hipblaslts_fp8_is_the_cards_own():
    call = CALL.replace("--b_type f8_r", "--b_type bf8_r").replace("bf16_r", "f8_r")
    assert [p[3:6] for p in read(call) + read(call, FNUZ)] == [
        ("e5m2", "e4m3fn", "e4m3fn"),
        ("e5m2fnuz", "e4m3fnuz", "e4m3fnuz"),
    ]


@pytest.mark.parametrize(
    ("flags", "scaling"),
    [
        ("--scaleA 1001 --scaleB 1001", "mx"),
        ("--scaleA 2 --scaleB 1001", "mx"),
        ("--scaleA 1 --scaleB 2", "row"),
        ("--scaleA --scaleB", "tensor"),
    ],
)
def test_hipblaslts_scale_modes(flags, scaling):
    assert read(CALL.replace("--scaleA 2 --scaleB 2", flags)) == [BOTH[0]._replace(scaling=scaling)]


def test_hipblaslts_groups():
    assert read(f"{CALL} -m 4096 -n 5 -k 512") == [Problem(21, 4096, 512, groups=2)]
    assert read(f"{CALL} -m 1024 -n 32 -k 4096") == BOTH


@pytest.mark.parametrize(
    ("name", "columns", "cells", "fields"),
    [
        ("a8w8_untuned_batched_gemm.csv", "B", "4", {"batch": 4}),
        ("types.csv", "A,B", "fp8,fp8", {}),
        ("a8w8_blockscale_untuned_gemm.csv", "us", "1.5", {"scaling": "block"}),
        ("a8w8_blockscale_tuned_gemm.csv", "kernelName", "_ZN5aiter3fp8", {"scaling": "block"}),
        ("a8w8_mxfp8_bpreshuffle_tuned_gemm.csv", "us", "1.5", {"scaling": "mx"}),
        ("a8w8_blockscale_mxscale_tuned.csv", "w_scale_block", "1x32", {"scaling": "mx"}),
        ("a8w8.csv", "op,q_dtype_w", "#1,torch.float8_e5m2", {"a": "e5m2", "b": "e5m2"}),
        ("a8w8.csv", "q_dtype_w", "torch.int8", {"a": "int8", "b": "int8"}),
    ],
)
def test_aiters_columns_and_file_names(tmp_path, name, columns, cells, fields):
    (folder := tmp_path / "blockscale").mkdir()
    (folder / name).write_text(f"M,N,K,{columns}\n16, 4096, 512,{cells}\n")
    assert workloads.read(str(folder / name), OCP) == {BOTH[0]._replace(**fields): 1}


@pytest.mark.parametrize("name", ["uint8", "float4_e2m1fn_x2", "int4", "bfloat16"])
def test_aiters_other_types_are_reported_unless_they_are_wide(name, caplog):
    assert read(f"M,N,K,q_dtype_w\n1,2,3,torch.{name}\n16,4096,512,") == BOTH[:1]
    assert ("passed over line 2: q_dtype_w" in caplog.text) == (name != "bfloat16")


PIECES = [*'x,;|\t "#-.\n\n', "16", "096", "1e99", "M,N,K", "m n k", "sum", "-m ", CALL, TUNABLE]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join))
def test_any_text_is_read_to_its_end_or_refused_by_line(text):
    try:
        problems = read(f"{text}\n16x4096x512")
    except ValueError as error:
        assert re.match(r"line \d+: ", str(error))
    else:
        assert problems[-1] == BOTH[0] and all(p == p.check() for p in problems)


@pytest.mark.parametrize("piece", ["1", "1 ", "1,", " ", "1x", "-", "k ", "m=1 ", "1x2x3\n"])
def test_time_grows_in_step_with_the_text(piece):
    def make_call(count):
        def call():
            assert read(f"{piece * count}?\n{CALL}")[-1] == BOTH[0]

        return call

    assert grows_in_step(make_call, 2_000)
