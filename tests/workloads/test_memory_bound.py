"""Norms, resizing, adaptive pooling and cross entropy as people write them."""

import json
from pathlib import Path

import pytest

from pretune import BadInput, Conv, CrossEntropy, Norm, Pool, Resize
from pretune.schema.problem import workload_line
from pretune.workloads import read_workloads
from tests.support import memory_bound
from tests.support.workloads import noted, read

X = (2, 8, 6, 6)
IMAGE = {"dtype": "f16", "input": X}


@pytest.mark.parametrize(
    ("written", "kind", "fields"),
    [
        ({"op": "BatchNorm2d", "weight_dtype": "torch.float32"}, Norm, {"kind": "batch", "weight_dtype": "f32"}),
        ({"op": "batch_norm", "track_running_stats": "no"}, Norm, {"kind": "batch", "running": False}),
        ({"op": "GroupNorm", "num_groups": 4, "weight": 0}, Norm, {"kind": "group", "groups": 4, "weight": False}),
        ({"op": "InstanceNorm2d", "affine": False}, Norm, {"kind": "instance", "weight": False, "bias": False}),
        ({"op": "LayerNorm", "elementwise_affine": 1, "bias": 0}, Norm, {"kind": "layer", "bias": False}),
        ({"kind": "RMSNorm", "weight": "TRUE", "eps": 1e-6}, Norm, {"kind": "rms"}),
        (
            {"op": "interpolate", "mode": "nearest-exact", "size": "9x7"},
            Resize,
            {"mode": "nearest_exact", "size": (9, 7)},
        ),
        ({"op": "upsample_bilinear2d", "scale_factor": "1.5 x 2"}, Resize, {"mode": "linear", "scale": (1.5, 2)}),
        ({"mode": "bilinear", "scale": "0,5"}, Resize, {"mode": "linear", "scale": 0.5}),
        ({"mode": "nearest", "scale": "(2,3)"}, Resize, {"mode": "nearest", "scale": (2, 3)}),
        ({"mode": "nearest", "size": 4}, Resize, {"mode": "nearest", "size": 4}),
        ({"mode": "avg", "size": 4}, Pool, {"mode": "average", "size": 4}),
        ({"op": "AdaptiveMaxPool2d", "output_size": [2, 3]}, Pool, {"mode": "max", "size": (2, 3)}),
        ({"op": "GlobalAveragePool"}, Pool, {"mode": "average", "size": 1}),
        ({"weight": [4, 8, 1, 1]}, Conv, {"weight": (4, 8, 1, 1)}),
    ],
)
def test_spellings(written, kind, fields):
    assert read(json.dumps(IMAGE | written)).problems == [kind(**IMAGE, **fields)]


def test_a_calls_own_numbers_are_passed_over():
    workload = read(
        "op,dtype,rows,num_classes,label_smoothing,ignore_index\nCrossEntropyLoss,half,4,9,0.1,0\n,half,4,9,0,"
    )
    assert workload.problems == [CrossEntropy(dtype="f16", rows=4, classes=9, smoothing=each) for each in (True, False)]
    assert "passed over ignore_index" in noted(workload)


def test_one_column_holds_a_convolutions_weight_and_a_norms():
    rows = "dtype,input,kind,weight\nf16,2x8x6x6,,4x8x1x1\nf16,2x8x6x6,batch,0\nf16,2x8x6x6,layer,"
    assert read(rows, assume={"weight": "no"}).problems == [
        Conv(weight=(4, 8, 1, 1), **IMAGE),
        Norm(kind="batch", weight=False, **IMAGE),
        Norm(kind="layer", **IMAGE),
    ]
    assert not read("dtype,input,kind\nf16,2x8,layer", assume={"weight": "no"}).problems[0].weight


def test_flags_and_words_are_swept_and_sizes_for_each_axis_are_not():
    norms = read(json.dumps(IMAGE | {"kind": ["batch", "layer"], "weight": [True, False]})).problems
    assert norms == [Norm(kind=kind, weight=each, **IMAGE) for kind in ("batch", "layer") for each in (True, False)]
    resized = read(json.dumps(IMAGE | {"op": "resize", "mode": ["nearest", "linear"], "scale": [2, 3]})).problems
    assert resized == [Resize(mode=mode, scale=(2, 3), **IMAGE) for mode in ("nearest", "linear")]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"op": "LayerNorm", "kind": "rms"}, "'kind': 'rms' does not agree with the op LayerNorm"),
        ({"op": "global_max_pool", "size": 2}, "'size': 2 does not agree"),
        ({"mode": "linear", "scale": "1,5"}, "ambiguous: write 1.5 for that number, or 1x5 for two axes"),
        ({"mode": "linear", "scale": "1,5 x 2"}, "'scale'"),
        ({"op": "resize", "mode": "bicubic", "scale": 2}, "'mode': expected one of nearest"),
        ({"kind": "layer", "input": [2, 8, "4~6"]}, "use a sweep"),
    ],
)
def test_faults_name_their_field(written, message):
    with pytest.raises(BadInput, match=message):
        read(json.dumps(IMAGE | written))


@pytest.mark.parametrize("op", memory_bound.OPS)
def test_what_is_printed_reads_back(op):
    problems = list(dict.fromkeys(memory_bound.random_problem(op, seed) for seed in range(100)))
    assert read(b"".join(workload_line(problem, 1) for problem in problems)).problems == problems


def test_the_benchmarks_suite_has_both_passes_of_each():
    problems = read_workloads([str(Path(__file__).parents[2] / "benchmarks/suites/memory_bound.jsonl")]).problems
    assert sum(problem.direction == "backward" for problem in problems) * 2 == len(problems) > 0
