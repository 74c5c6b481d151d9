"""A kind of GPU with its library versions: the scope in which a plan holds."""

import re
import reprlib

import msgspec

from pretune.schema.errors import BadInput

_ID = re.compile(
    r"([a-z0-9-]{1,80})-sm(\d{1,2})(\d)x(\d{1,4})-cu(\d{1,3})-cudnn([\d.]{1,20})-lt([\d.]{1,20})", re.ASCII
)


class Target(msgspec.Struct, frozen=True):
    model: str
    compute_capability: tuple[int, int] = (0, 0)
    sm_count: int = 0
    cuda_major: int = 0
    cudnn: str = ""
    cublaslt: str = ""

    @property
    def id(self) -> str:
        if self == CPU:
            return "cpu"
        major, minor = self.compute_capability
        return f"{self.model}-sm{major}{minor}x{self.sm_count}-cu{self.cuda_major}-cudnn{self.cudnn}-lt{self.cublaslt}"

    @classmethod
    def parse(cls, text: str) -> "Target":
        if text == "cpu":
            return CPU
        match = _ID.fullmatch(text)
        if not match:
            example = "h200-sm90x132-cu13-cudnn9.19.0-lt13.1.0"
            raise BadInput(f"{reprlib.repr(text)} is not a target id such as {example} or cpu; see `pretune target`")
        model, major, minor, sm_count, cuda, cudnn, cublaslt = match.groups()
        return cls(model, (int(major), int(minor)), int(sm_count), int(cuda), cudnn, cublaslt)

    def differences(self, other: "Target") -> list[str]:
        """What `other` has that this target has not, such as "cuDNN 9.20.0, not 9.19.0"."""
        labels = ("GPU", "compute capability", "SM count", "CUDA", "cuDNN", "cuBLASLt")
        pairs = zip(labels, msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return [f"{label} {theirs or 'none'}, not {ours or 'none'}" for label, ours, theirs in pairs if ours != theirs]


CPU = Target("cpu")


def model_slug(device_name: str) -> str:
    """The model as ids spell it: "NVIDIA H100 80GB HBM3" is h100-80gb-hbm3."""
    return "-".join(re.findall(r"[a-z0-9]+", device_name.lower().removeprefix("nvidia")))


class Ceilings(msgspec.Struct, frozen=True):
    """The measured roofline: a large copy, counting reads and writes, and a large GEMM for each dtype."""

    bandwidth_gbs: float
    tflops: dict[str, float]

    def floor_us(self, dtype: str, flops: float, moved_bytes: float) -> float:
        """The time that no plan should beat by much, unless its data stays in cache."""
        compute_us = flops / self.tflops[dtype] / 1e6 if dtype in self.tflops else 0.0
        return max(compute_us, moved_bytes / self.bandwidth_gbs / 1e3)


class TargetInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a worker publishes about its target."""

    target: Target
    ceilings: Ceilings | None = None
    device_properties: str | None = None  # cuDNN's, which let its heuristics run with no GPU
