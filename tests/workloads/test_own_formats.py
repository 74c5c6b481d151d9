import gzip
import json

import pytest

from pretune.schema.conv import Conv
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.schema.pool import Pool
from pretune.workloads.source import HEAD_BYTES
from tests.support.workloads import counts, noted, read

GEMM = Gemm(dtype="f16", m=1024, n=6, k=8, trans_b=True)
CONV = Conv(
    dtype="bf16",
    input=(2, 4, 9, 9),
    weight=(8, 4, 3, 3),
    padding=1,
    layout="channels_last",
    direction="backward_filter",
)
ENTRIES = [
    {"op": "gemm", "name": "café", "dtype": "f16", "m": 1024, "n": 6, "k": 8, "trans_b": True, "count": 3},
    {"op": "conv", "dtype": "bf16", "input": [2, 4, 9, 9], "weight": [8, 4, 3, 3], "padding": 1}
    | {"layout": "channels_last", "direction": "backward_filter"},
]
LINES = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)
SHEET = (
    "name,op,dtype,m,n,k,trans_b,input,weight,padding,layout,direction,count\n"
    "café,gemm,f16,1024,6,8,true,,,,,,3\n"
    ",conv,bf16,,,,,2x4x9x9,8x4x3x3,1,channels_last,backward_filter,\n"
)
GOOD = '{"op": "gemm", "dtype": "f16", "m": 1, "n": 2, "k": 3}'
FORMS = {
    "lines": LINES,
    "comments, commas and a fence": "```json\n# mine\n\n" + LINES.replace("}\n", "}, // one\n") + "```\n",
    "array": json.dumps(ENTRIES),
    "indented array": json.dumps(ENTRIES, indent=2),
    "indented objects": "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES),
    "numbers as text": LINES.replace("1024", '"1024"').replace('"padding": 1', '"padding": [["1", "1"], 1.0]'),
    "other words": LINES.replace('"f16"', '"torch.Float16"')
    .replace("channels_last", "NHWC")
    .replace("backward_filter", "WGRAD")
    .replace('"trans_b": true', '"TransB": "T"')
    .replace('"op": "gemm", ', ""),
    "csv": SHEET,
    "semicolons": "sep=;\n" + SHEET.replace(",", ";").replace("2x4x9x9", "2, 4, 9, 9"),
    "tabs": SHEET.replace(",", "\t").replace("true", "TRUE").replace("f16\t1024", "half\t1024.0"),
    "title and blank rows": "My layers,,,\n,,,\n" + SHEET.replace("trans_b", " Trans B ") + ",,,,\n",
    "thousands and brackets": SHEET.replace("1024", '"1,024"').replace("2x4x9x9", '"(2, 4, 9, 9)"'),
    "colours": SHEET.replace("café", "\x1b[32mcafé\x1b[0m"),
}
SAVES = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_workload(form, save):
    workload = read(SAVES[save](FORMS[form]))
    assert [(item.problem, item.name, item.count) for item in workload.items] == [(GEMM, "café", 3), (CONV, "", 1)]


@pytest.mark.parametrize(
    "text",
    [
        '{"op": "pool", "mode": "average", "input": [[2, 3], 4, 9, 9], "window": [3, 2], "stride": [2, 1], '
        '"padding": [1, 0], "count_padding": true, "direction": "backward"}',
        "Op,Input,Kernel Size,Strides,Pad,count_include_pad,Direction,Dilation\n"
        "AvgPool2d,2..3x4x9x9,3x2,2x1,1x0,yes,bwd,1",
        "mode;input;kernel;stride;padding;count padding;direction;ceil_mode\n"
        "AVG;[2..3,4,9,9];3,2;2,1;1,0;T;Backward;no",
    ],
)
def test_pooling(text):
    window = {"window": (3, 2), "stride": (2, 1), "padding": (1, 0), "count_padding": True}
    fields = {"dtype": "f16", "layout": "channels_last"}
    assert read(text, **fields).problems == [
        Pool(mode="average", direction="backward", input=(batch, 4, 9, 9), **window, **fields) for batch in (2, 3)
    ]


def test_assume_sets_only_what_a_file_does_not_record():
    def transposed(text):
        return [problem.trans_b for problem in read(text, dtype="f16", assume={"trans_b": True}).problems]

    assert transposed("M,N,K\n4,5,6") == transposed('{"M": 4, "N": 5, "K": 6}') == [True]
    assert transposed("M,N,K,trans_b\n4,5,6,no\n5,5,6,\n6,5,6") == [False] * 3
    assert transposed(GOOD) == [False]


def test_duplicates_merge_and_keep_the_first_name():
    workload = read(LINES + LINES.replace("café", "later").replace('"k": 8', '"k": 8, "ldb": 8'))
    assert [(item.name, item.count) for item in workload.items] == [("café", 6), ("", 2)]


def test_a_problem_may_be_named_after_a_driver_command():
    for text in (LINES, SHEET, json.dumps(ENTRIES, indent=1, ensure_ascii=False)):
        assert counts(read(text.replace("café", "MIOpenDriver conv -n 1"))) == {GEMM: 3, CONV: 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD.replace('"m": 1', '"m": 0'), "field 'm': must be from 1"),
        (GOOD.replace('"m"', '"mm"'), "field 'mm': unknown"),
        (GOOD.replace("f16", "int8"), "field 'dtype'"),
        (GOOD.replace("}", ', "m": 5}'), "field 'm': given twice"),
        (GOOD.replace("}", ', "M": 5}'), "field 'm': given twice"),
        (GOOD.replace("}", ', "count": 0}'), "field 'count'"),
        (GOOD.replace("}", ', "name": "' + "x" * 501 + '"}'), "field 'name'"),
        (GOOD.replace("}", ",}"), "not valid JSON: remove the comma"),
        (GOOD.replace('"m": 1', '"m": "64,128"'), "field 'm': '64,128' is ambiguous"),
        (GOOD.replace('"m": 1', '"m": "1.000"'), "field 'm': '1.000' is ambiguous"),
        (GOOD.replace('"m": 1', '"m": []'), "field 'm': an empty list"),
        (GOOD.replace('"m": 1', '"m": "9..2"'), "field 'm': the range"),
        (GOOD.replace('"m": 1', '"m": "1..9*1"'), "field 'm': the range"),
        (GOOD.replace('"m": 1', '"m": "1-9"'), "field 'm': '1-9' is neither"),
        (GOOD.replace('"m": 1', '"m": [5, 0]'), "field 'm': must be from 1"),
        (GOOD.replace('"m": 1', '"m": ' + "9" * 5000), "a number has too many digits"),
        (GOOD[:-9], "not valid JSON"),
        (GOOD + " " * 500_000 + "x", "more text follows"),
        ('{"dtype": "f16", "weight": [1, 1, 1], "input": [' + "[1, 2], " * 20_000 + "1]}", "field 'input'"),
        (GOOD + GOOD, "more text follows"),
        ("[1, 2]", "expected an object"),
        ('{"m": ' + "[" * 100_000, "nested too deeply"),
        (GOOD + " " * 2**21 + "x", "longer than the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_line_is_an_error_or_with_skip_bad_a_note(line, message):
    text = f"{GOOD}\n\n{line}\n{GOOD}\n"
    with pytest.raises(BadInput, match=f"file, line 3: {message}"):
        read(text)
    workload = read(text, skip_bad=True)
    assert counts(workload) == {Gemm(dtype="f16", m=1, n=2, k=3): 2}
    assert f"skipped line 3: {message}" in noted(workload)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[\n{GOOD},\n{GOOD.replace('3', 'x')},\n{GOOD}]", "line 3: not valid JSON"),
        (f"[\n{GOOD},\n{GOOD}\n", "line 4: .* cut short"),
        (SHEET.replace("2x4x9x9", "2,4,9,9"), "line 3: a cell has no column name"),
        (SHEET.replace("2x4x9x9", '"[2,4,9,9"'), "line 3: field 'input': the brackets"),
        (SHEET.replace("gemm,f16,1024", ",f16,"), "line 2: field 'm': missing"),
        ("input,window,dtype\n1x2x9x9,3,f16", "line 2: field 'mode': missing"),
        ("op,mode,input,window\nmax_pool2d,avg,1x2x9x9,3", "line 2: field 'mode': 'avg' does not agree"),
        ("m,n,k,dtype\n#REF!,2,3,f16\n1,2,3,f16", "line 2: field 'm'"),
        ("m,n,k\n1,2,3", "line 2: field 'dtype': missing; --dtype sets it"),
        (SHEET.replace("count", "remark"), "line 2: field 'remark': unknown"),
        (SHEET.encode("cp1252"), "line 2: field 'name': is not UTF-8"),
        (gzip.compress(LINES.encode())[:-20], "gzip data is damaged"),
        (b"PK\x03\x04rest", "save the sheet as CSV"),
        ("\nhello\n", "line 2: 'hello' begins no known format"),
        ("", "holds no convolution or GEMM"),
        ("[]", "holds no convolution or GEMM"),
    ],
)
def test_a_bad_file_names_its_cause(content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_skip_bad_finds_the_next_object_of_an_array():
    assert [item.count for item in read(f"[{GOOD}, {GOOD.replace('3', 'x')}, {GOOD}]", skip_bad=True).items] == [2]


def test_a_row_that_starts_like_a_comment_is_counted():
    assert "rows that start like a comment: 1" in noted(read(SHEET.replace("café", "#1")))


@pytest.mark.parametrize("frame", ["{}", "[{}]"])
def test_lines_are_counted_past_the_first_buffer(frame):
    repeats = 3 * HEAD_BYTES // len(GOOD + " " * 1000)
    with pytest.raises(BadInput, match=f"line {repeats + 1}: field 'k'"):
        read(frame.format(f"{GOOD},{' ' * 1000}\n" * repeats + GOOD.replace("3", "-3")))


@pytest.mark.parametrize(
    ("sweep", "sizes"),
    [
        ([1, 8, 3], [1, 8, 3]),
        ("2..5", [2, 3, 4, 5]),
        ("8 .. 30 : 8", [8, 16, 24]),
        ("1..20*3", [1, 3, 9]),
        ([1, "16..32:16"], [1, 16, 32]),
        ({"from": 2, "to": 6, "step": 2}, [2, 4, 6]),
        ({"from": 2, "to": 8, "factor": 2}, [2, 4, 8]),
    ],
)
def test_sweeps(sweep, sizes):
    gemms, convs = (
        read(json.dumps(entry)) for entry in (ENTRIES[0] | {"m": sweep}, ENTRIES[1] | {"input": [sweep, 4, 9, 9]})
    )
    assert [(item.problem.m, item.count) for item in gemms.items] == [(size, 3) for size in sizes]
    assert [item.problem.input[0] for item in convs.items] == sizes


def test_several_sweeps_give_every_combination():
    workload = read('dtype,m,n,k\n"half, bfloat16","1, 2","[4,8]",16\n')
    expected = {Gemm(dtype=dtype, m=m, n=n, k=16) for dtype in ("f16", "bf16") for m in (1, 2) for n in (4, 8)}
    assert set(workload.problems) == expected


def test_a_huge_sweep_is_refused_unexpanded():
    with pytest.raises(BadInput, match=r"line 1: field 'm, n': the sweep makes 1,000,000,000,000,000,000 .* 100,000"):
        read(json.dumps(ENTRIES[0] | {"m": "1..1000000000", "n": "1..1000000000"}))


def test_options_fill_gaps_and_override_nothing():
    workload = read("m,n,k,dtype\n1,2,3,\n1,2,3,f64\n", dtype="bf16", batch=4)
    assert [problem.dtype for problem in workload.problems] == ["bf16", "f64"]
    assert workload.notes == ["--batch had no effect"]


def test_every_flag_of_an_op_may_be_a_word():
    [problem] = read("dtype,m,n,k,trans_b,row_scales,fast_accum\ne4m3,16,32,64,yes,yes,TRUE\n").problems
    assert problem.row_scales is True and problem.fast_accum is True
