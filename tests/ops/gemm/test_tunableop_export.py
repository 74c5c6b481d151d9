import pytest
from msgspec.structs import replace

from pretune.cache.atomic import replacing
from pretune.ops.gemm import tunableop_export
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, CublasLtPlan, Inner
from tests.support.records import BASELINE, H200, tuned
from tests.support.reports import FUSED, UNFUSED, fill_cache
from tests.support.workloads import read, run

LINEAR = Gemm(dtype="bf16", m=6, n=10, k=14, trans_b=True, epilogue="bias")
PLAN = CublasLtPlan(66, 1, 2, 3, 4, 5, 6, 7, 8)


def write_tunableop(records, path):
    with replacing(path) as file:
        return tunableop_export.write_tunableop(records, file)


def record(problem, plans=(PLAN,), target=H200, time_us=10.0):
    return tuned(problem, target, plans, time_us).record


def test_the_file_has_pytorchs_validators_and_names(tmp_path):
    write_tunableop([record(LINEAR)], tmp_path / "out.csv")
    version, *rest = (tmp_path / "out.csv").read_text().splitlines()
    assert version.startswith("Validator,PT_VERSION,2.")
    assert rest == [
        "Validator,CUBLASLT_VERSION,130100",
        "Validator,CUDA_DEVICE,9.0:NVIDIA H200",
        "GemmAndBiasTunableOp_BFloat16_TN,tn_10_6_14_ld_14_14_10,"
        "Gemm_Cublaslt_id_66_tile_1_stages_2_splitk_3_red_4_swizzle_5_custom_6_inner_7_cluster_8,0.01",
    ]


def test_it_reads_back_as_the_same_problems(tmp_path):
    plain = replace(LINEAR, epilogue="none")
    problems = [LINEAR, replace(plain, dtype="tf32", trans_a=True), replace(plain, dtype="f64", batch=3)]
    problems += [replace(plain, dtype="f32", trans_b=False, lda=16, ldb=24, ldd=32), replace(plain, m=1)]
    write_tunableop(map(record, problems), tmp_path / "out.csv")
    assert set(read((tmp_path / "out.csv").read_text()).problems) == set(problems)


def test_only_what_pytorch_can_launch_and_tell_apart_is_written(tmp_path):
    padded = Composite("pad", (), (Inner(LINEAR, PLAN),))
    greedy = record(replace(LINEAR, m=2))
    left_out = [record(FUSED, [UNFUSED]), record(replace(LINEAR, m=3), [padded])]
    left_out += [replace(greedy, plans=(replace(greedy.best, workspace_bytes=2**20 + 1),))]
    left_out += [record(replace(LINEAR, m=4), [PLAN, padded], time_us=30.0)]
    changes = [{"epilogue": "gelu_bias"}, {"accumulate": True}, {"alignment": 2}, {"dtype": "e4m3"}, {"sm_count": 9}]
    left_out += [record(replace(LINEAR, **change)) for change in changes]
    notes = write_tunableop([*left_out, record(LINEAR, [padded, PLAN])], tmp_path / "out.csv")
    assert read((tmp_path / "out.csv").read_text()).problems == [LINEAR]
    assert sum(int(note.split()[2].rstrip(":")) for note in notes if note.startswith("left out")) == len(left_out)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("h100-80gb-hbm3", "NVIDIA H100 80GB HBM3"),
        ("a100-sxm4-80gb", "NVIDIA A100-SXM4-80GB"),
        ("a100-80gb-pcie", "NVIDIA A100 80GB PCIe"),
        ("geforce-rtx-4090", "NVIDIA GeForce RTX 4090"),
        ("tesla-t4", "Tesla T4"),
    ],
)
def test_device_names(tmp_path, model, name):
    write_tunableop([record(LINEAR, target=H200.replace("h200", model))], tmp_path / "out.csv")
    assert f"Validator,CUDA_DEVICE,9.0:{name}\n" in (tmp_path / "out.csv").read_text()


def test_with_nothing_to_write_the_old_file_stays(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(BadInput, match="no plain cuBLASLt plan"):
        write_tunableop([record(LINEAR, ["matmul"], "cpu")], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("baseline", "written"),
    [(replace(BASELINE, time_us=9.0), False), (replace(BASELINE, time_us=9.0, wrong=True), True), (None, True)],
)
def test_a_plan_must_match_the_baseline_and_not_only_the_heuristic(tmp_path, baseline, written):
    judged = replace(record(replace(LINEAR, m=2)), baseline=baseline)
    notes = write_tunableop([record(LINEAR), judged], tmp_path / "out.csv")
    assert (judged.problem in read((tmp_path / "out.csv").read_text()).problems) == written
    assert any("1 were compared with the heuristic only" in note for note in notes) == (baseline is None)


def test_the_export_command(tmp_path):
    fill_cache()
    done = run("export", "--format", "tunableop", "--target", H200, "-o", tmp_path / "out.csv")
    assert "left out 1: convolutions" in done.stderr and "has not been run" in done.stderr
    assert len(read((tmp_path / "out.csv").read_text()).problems) == 2
