"""Plain cuBLASLt winners as a results file for the TunableOp of PyTorch 2.14."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import IO

from msgspec.structs import astuple

from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from pretune.schema.plan import CublasLtPlan
from pretune.schema.problem import op_plural
from pretune.schema.record import Ranked, Record
from pretune.schema.serving import baseline_of
from pretune.schema.target import Target

CHECKED_TORCH = "2.14.1"
WORKSPACE_BYTES = 1 << 20  # PyTorch's default for cuBLASLt; an algorithm that needs more is refused at launch

_TYPES = {"f16": "Half", "bf16": "BFloat16", "f32": "float", "tf32": "tf32", "f64": "double"}
_ALGORITHM = "Gemm_Cublaslt_id_{}_tile_{}_stages_{}_splitk_{}_red_{}_swizzle_{}_custom_{}_inner_{}_cluster_{}"
_SPELLINGS = {"geforce": "GeForce", "pcie": "PCIe", "ada": "Ada", "generation": "Generation", "ti": "Ti"}
_SPELLINGS |= {word: word.title() for word in ("tesla", "quadro", "laptop", "blackwell", "server", "edition")}


def write_tunableop(records: Iterable[Record], file: IO[bytes]) -> list[str]:
    """Write one target's records, and return notes for the user. Having nothing to write is BadInput."""
    lines, targets, left_out = [], set(), Counter[str]()
    unmeasured = 0
    for record in records:
        targets.add(record.target)
        if reason := _inexpressible(record):
            left_out[reason] += 1
        elif winner := _winner(record):
            lines.append(_line(record, winner))
            unmeasured += record.baseline is None
        else:
            left_out["no plain cuBLASLt plan within 1 MiB of workspace is as fast as the baseline"] += 1
    notes = [f"left out {count}: {reason}" for reason, count in left_out.most_common()]
    if len(targets) > 1:
        raise BadInput(f"a TunableOp file is for one GPU; choose with --target: {', '.join(sorted(targets))}")
    if not lines:
        raise BadInput("\n".join(["there is no plain cuBLASLt plan to export", *notes]))
    if unmeasured:
        notes.append(f"{unmeasured} were compared with the heuristic only: `pretune tune` measures their baseline")
    validators = _validators(Target.parse(targets.pop()))
    head = [f"Validator,{name},{value}" for name, value in validators.items()]
    file.write("".join(f"{line}\n" for line in (*head, *sorted(lines))).encode())
    return [
        f"cuBLASLt algorithms written: {len(lines)}",
        *notes,
        f"PyTorch ignores the file unless torch.cuda.tunable.get_validators() gives {', '.join(validators.values())}; "
        "correct the Validator lines if it spells the version or the GPU's name otherwise",
        f"the format follows PyTorch {CHECKED_TORCH}'s headers, and has not been run in PyTorch",
    ]


def _inexpressible(record: Record) -> str | None:
    """TunableOp looks up by type, sizes and leading dimensions alone, so only the plainest call may hold a line."""
    problem = record.problem
    if record.ranges:
        return "ranges, since TunableOp takes exact sizes"
    if not isinstance(problem, Gemm):
        return op_plural(problem.op)
    if problem.dtype not in _TYPES or problem.out_dtype:
        return "FP8 or mixed types, for which TunableOp loads no cuBLASLt algorithm"
    if problem.bf16_products:
        return "f32 as bf16 products, which TunableOp does not tell from plain f32"
    if problem.epilogue not in (("none", "bias") if problem.batch == 1 else ("none",)):
        return "epilogues other than a bias"
    strided = (problem.stride_a, problem.stride_b, problem.stride_d) != (None, None, None)
    if problem.accumulate or problem.alignment < 16 or problem.sm_count or strided:
        return "accumulate, alignment, sm_count or batch strides, which TunableOp does not tell apart"
    return None


def _winner(record: Record) -> Ranked | None:
    baseline = baseline_of(record)
    for ranked in record.plans:
        no_slower = baseline.wrong or ranked.time_us <= baseline.time_us
        if isinstance(ranked.plan, CublasLtPlan) and ranked.workspace_bytes <= WORKSPACE_BYTES and no_slower:
            return ranked
    return None


def _line(record: Record, winner: Ranked) -> str:
    gemm = record.problem
    assert isinstance(gemm, Gemm)
    # Column-major: its first operand is our B, and its m is our n.
    trans = "nt"[gemm.trans_b] + "nt"[gemm.trans_a]
    lda = gemm.ldb or (gemm.k if gemm.trans_b else gemm.n)
    ldb = gemm.lda or (gemm.m if gemm.trans_a else gemm.k)
    kind = "GemmStridedBatched" if gemm.batch > 1 else "GemmAndBias" if gemm.epilogue == "bias" else "Gemm"
    batch = f"_B_{gemm.batch}" if gemm.batch > 1 else ""
    signature = f"{trans}_{gemm.n}_{gemm.m}_{gemm.k}{batch}_ld_{lda}_{ldb}_{gemm.ldd or gemm.n}"
    operator = f"{kind}TunableOp_{_TYPES[gemm.dtype]}_{trans.upper()}"
    return f"{operator},{signature},{_ALGORITHM.format(*astuple(winner.plan))},{winner.time_us / 1000:.6g}"


def _validators(target: Target) -> dict[str, str]:
    major, minor, patch, *_ = *map(int, re.findall(r"\d+", target.cublaslt)), 0, 0, 0
    return {
        "PT_VERSION": _torch_version(),
        "CUBLASLT_VERSION": str(major * 10000 + minor * 100 + patch),
        "CUDA_DEVICE": "{}.{}:{}".format(*target.compute_capability, _device_name(target.model)),
    }


def _torch_version() -> str:
    """The installed release if it can load the file."""
    with suppress(metadata.PackageNotFoundError):
        release = re.findall(r"\d+", metadata.version("torch"))[:3]
        if [int(number) for number in release] >= [2, 14]:
            return ".".join(release)
    return CHECKED_TORCH


def _device_name(model: str) -> str:
    """The driver's name for the GPU, as far as a target id's lower-case form lets it be told."""
    if board := re.fullmatch(r"(tesla-)?([av]\d00-(?:sxm\d|pcie)-\d+gb)", model):
        return f"{'Tesla' if board[1] else 'NVIDIA'} {board[2].upper()}"
    name = " ".join(_SPELLINGS.get(word, word.upper()) for word in model.split("-"))
    return name if name.startswith(("Tesla", "Quadro")) else f"NVIDIA {name}"
