"""Stored bytes that must never change, and the documented way to read them without pretune."""

import hashlib
import re
import struct
from pathlib import Path

import pytest
from msgspec.structs import replace

from pretune.cache import misses
from pretune.cache.snapshot import Snapshot
from pretune.cache.transfer import check_snapshot
from pretune.schema import wire
from pretune.schema.plan import Composite, CublasLtPlan, CudnnPlan, Inner, KernelPlan, NumpyPlan, plan_id
from pretune.schema.problem import parse_problem, problem_key
from pretune.schema.record import Record
from pretune.schema.target import Ceilings, Target, TargetInfo
from tests.support.records import H200, gemm, pool, tuned

GOLDEN = Path(__file__).parent / "golden"
PAGE = (Path(__file__).parents[2] / "docs/formats.md").read_text()

LINEAR = {"op": "gemm", "dtype": "bf16", "m": 4096, "n": 1024, "k": 768, "trans_b": True}
STEM = {"op": "conv", "dtype": "f16", "input": [8, 3, 224, 224], "weight": [64, 3, 7, 7], "layout": "channels_last"}
STEM |= {"stride": [2, 2], "dilation": [1, 1], "padding": [[3, 3], [3, 3]]}
FP8 = {"op": "gemm", "dtype": "e4m3", "b_dtype": "e5m2", "out_dtype": "f32", "m": 16, "n": 32, "k": 64, "trans_b": True}
FP8 |= {"batch": 2, "lda": 128, "stride_b": 0, "epilogue": "bias", "accumulate": True, "alignment": 8, "sm_count": 66}
CAUSAL = {"op": "conv", "dtype": "tf32", "input": [1, 8, 16], "weight": [8, 1, 3], "direction": "backward_data"}
CAUSAL |= {"groups": 8, "stride": [1], "dilation": [1], "padding": [[2, 0]]}
FUSED = {"op": "conv", "dtype": "bf16", "input": [1, 8, 4, 4, 4], "weight": [8, 8, 1, 1, 1], "bias": True}
FUSED |= {"stride": [1] * 3, "dilation": [1] * 3, "padding": [[0, 0]] * 3}
FUSED |= {"activation": "leaky_relu", "negative_slope": 0.2, "residual": "after_activation"}
NORM = {"op": "norm", "dtype": "bf16", "kind": "batch", "input": [8, 32, 56, 56], "weight_dtype": "f32"}
RESIZE = {"op": "resize", "dtype": "f16", "mode": "linear", "input": [2, 8, 16, 16], "scale": [2.0, 1.5]}
ADAPTIVE = {"op": "pool", "dtype": "f32", "mode": "average", "input": [2, 8, 16, 16], "size": [6, 6]}
LOSS = {"op": "cross_entropy", "dtype": "f32", "rows": 64, "classes": 1000, "direction": "backward", "smoothing": True}
KEYS = {
    "52153ac05857e57983396c6507ea38c5": LINEAR,
    "a74b50143d2b94ab065514a56202d0f8": STEM,
    "a85703c21f07492e8c3149ffb052562c": FP8,
    "0f99ac5a37121d540777f2e1c6d6b737": CAUSAL,
    "dcdbd62086b62fb4c56c8d205992eb72": FUSED,
    "99359a1e5b14817acfae1e16062ea061": NORM,
    "58fe31233d9583bff2d3667e2e614aed": RESIZE,
    "edc5bb1df373cbd10402d999f06ddd6d": ADAPTIVE,
    "aeecfac52726a87f519bbf7805e4bff4": LOSS,
}
PLANS = (
    CudnnPlan(46, (("STAGES", 3), ("TILEK", 1))),
    Composite("pad", (("multiple", 16),), (Inner(gemm(), CublasLtPlan(66, tile=23, stages=35, cluster_shape=3)),)),
    KernelPlan("direct"),
    NumpyPlan("im2col"),
)
RESULT = tuned(parse_problem(STEM), H200, PLANS, attachment=b"compiled", baseline=None)
AS_STORED = replace(RESULT.record, plans=tuple(replace(ranked, contained=None) for ranked in RESULT.record.plans))


@pytest.fixture(scope="module")
def reader():
    """The page's own code."""
    source, names = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {}
    assert re.findall(r"import (\w+)", source) == ["hashlib", "zlib", "msgpack"]
    exec(source, names)
    return names


def fill(store):
    store.add_target(TargetInfo(Target.parse(H200), Ceilings(4000.0, {"bf16": 700.0}), "properties"))
    store.publish_many([RESULT, tuned(gemm(), baseline=None)])
    store.ban("cpu", problem_key(gemm(9)), [plan_id(NumpyPlan("fast"))])


@pytest.mark.parametrize("key", KEYS)
def test_golden_keys(key, reader):
    assert problem_key(parse_problem(KEYS[key])) == reader["problem_key"](KEYS[key]) == key


def test_golden_plan_ids():
    assert list(map(plan_id, PLANS)) == ["308e309f373d", "ab6c0fcfb380", "4de2b9f9594b", "c17c5704cc48"]


def test_golden_record():
    data = bytes.fromhex((GOLDEN / "record-1.hex").read_text())
    assert wire.unpack(data, Record, "record") == AS_STORED


def test_golden_snapshot():
    with Snapshot(GOLDEN / "snapshot-1.bin") as snapshot:
        check_snapshot(snapshot)
        assert list(map(snapshot.with_attachments, snapshot.records(H200))) == [replace(RESULT, record=AS_STORED)]


def test_the_page_names_every_key_in_redis(store, redis_client):
    fill(store)
    store.publish(tuned(pool(), attachment=b"code"))
    misses.note(redis_client, H200, {gemm(): 1, pool(): 1}, {"hits": 1})
    assert redis_client.dbsize() >= 10
    for key in redis_client.scan_iter():
        pattern = re.sub("[0-9a-f]{32}", "DIGEST", re.sub(f"{H200}|cpu", "TARGET", key.decode()))
        assert f"| `{pattern}` | {redis_client.type(key).decode().replace('zset', 'sorted set')} |" in PAGE


def test_another_runtime_reads_a_plan_and_notes_a_miss(store, redis_client, reader):
    fill(store)
    plan = {"kind": "cudnn", "engine": 46, "knobs": [["STAGES", 3], ["TILEK", 1]]}
    assert reader["best_plan"](redis_client, H200, STEM, 0) == (plan, b"compiled")
    assert reader["best_plan"](redis_client, H200, LINEAR, 0) is None
    for calls, problem in enumerate(KEYS.values(), 1):
        reader["note_miss"](redis_client, H200, problem, calls)
    noted = [missed.problem for missed in misses.most_called(redis_client, H200)]
    assert noted == [parse_problem(problem) for problem in reversed(KEYS.values())]


def test_another_runtime_reads_a_snapshot(reader):
    data = (GOLDEN / "snapshot-1.bin").read_bytes()
    assert data.startswith(b"PRETUNE\0\0\0\0\1") and hashlib.sha256(data[:-32]).digest() == data[-32:]
    manifest = reader["open_envelope"](data[int.from_bytes(data[-40:-32]) : -40])
    key, offset, length = struct.unpack_from(">16sQI", data, manifest["targets"][1]["records"]["offset"])
    assert KEYS[key.hex()] == reader["open_envelope"](data[offset : offset + length])["problem"] == STEM
