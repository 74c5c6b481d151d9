import json

import pytest

from tests.support.workloads import run


def test_its_output_reads_back_unchanged_from_standard_input():
    printed = run("problems", "demo", "bert-base", "--training", "--dtype", "Float16").stdout
    assert run("problems", "-", stdin=printed).stdout == printed
    assert {json.loads(line)["dtype"] for line in printed.splitlines()} == {"f16"}


def test_notes_go_to_standard_error_and_options_are_respelled():
    line = "GemmAndBiasTunableOp_float_TN,tn_10_6_14_ld_14_14_10"
    done = run("problems", "-", "--assume", "Epilogue=GELU_BIAS", "--seq-len", 4, stdin=line)
    assert json.loads(done.stdout)["epilogue"] == "gelu_bias"
    assert "standard input: assumed that f32" in done.stderr and "--seq-len had no effect" in done.stderr


def test_a_name_survives_an_ascii_locale_and_cannot_steer_the_terminal():
    line = json.dumps({"dtype": "f16", "m": 1, "n": 2, "k": 3, "name": "café\x9b2J\ud800"})
    done = run("problems", "-", stdin=line, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert json.loads(done.stdout)["name"] == "café 2J "


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "-"], "standard input, line 1: field 'dtype': missing"),
        (["."], "Is a directory"),
        (["demo", "--dtype", "int4"], "--dtype: expected one of"),
        (["demo", "--dtype", "e4m3"], "demo: field 'dtype'"),
        (["demo", "--dim", "batch"], "--dim: expected NAME=N"),
    ],
)
def test_bad_input_exits_with_2_and_prints_no_problem(arguments, message):
    done = run("problems", *arguments, stdin='{"m": 1, "n": 2, "k": 3}', status=2)
    assert message in done.stderr and not done.stdout
