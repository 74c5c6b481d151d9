"""A call in compiled code and the pointwise kernel after it, as one problem."""

from typing import NamedTuple

from msgspec.structs import replace

from pretune.schema.aten.call import CallBinding, NotServed, Rival
from pretune.schema.conv import DEFAULT_SLOPE, Conv
from pretune.schema.gemm import EPILOGUES, Epilogue, Gemm
from pretune.schema.problem import Problem

# No record has the time of the compiler's kernel, so it is taken to be short. On an H200 they move 2.3 to 3.9 TB/s.
_BYTES_PER_US, _LAUNCH_US = 5e6, 1.0
_GEMM_EPILOGUES = {epilogue: name for name, epilogue in EPILOGUES.items()}


class Pointwise(NamedTuple):
    """What the kernel does to the call's result, in this order but for the residual."""

    bias: bool = False
    norm_eps: float | None = None  # of an evaluation-mode batch norm
    activation: str = "identity"
    negative_slope: float = DEFAULT_SLOPE
    residual: str | None = None
    folds: bool = False  # a kernel has to fold the norm into the weights first, or to convert the bias

    def fused_with(self, plain: CallBinding, arguments: int) -> CallBinding:
        """The bias and the residual are read from the two places after the call's own arguments."""
        problem = self._problem(plain.problem)
        moved = problem.result.nbytes * (3 if self.residual else 2)
        moved -= 0 if self.norm_eps is None else 2 * problem.sources[1].nbytes
        if moved <= 0 or problem.sources[1].size >= 2**31:
            raise NotServed("batch norms that cost more to fold than to apply")
        reads = plain.reads | {"residual": (arguments + 1, problem.result.strides)}
        reads |= {"bias": (arguments, (1,))} if self.bias or self.folds else {}
        reads = {each.name: reads[each.name] for each in problem.operands() if each.role == "in"}
        rival = Rival(moved / _BYTES_PER_US + (0 if self.folds else _LAUNCH_US), plain.problem)
        return CallBinding(problem, reads, plain.returns, rival)

    def _problem(self, plain: Problem) -> Problem:
        has_norm = self.norm_eps is not None
        bias = self.bias or has_norm or plain.fused
        if self.bias and plain.fused:
            raise NotServed("calls with two biases")
        if isinstance(plain, Conv) and not (has_norm and plain.direction != "forward"):
            ending = {"activation": self.activation, "negative_slope": self.negative_slope, "residual": self.residual}
            return replace(plain, bias=bias, **ending)
        epilogue = _GEMM_EPILOGUES.get(Epilogue(self.activation, bias))
        if isinstance(plain, Gemm) and epilogue and not (has_norm or self.residual or plain.accumulate):
            return replace(plain, epilogue=epilogue)
        raise NotServed("pointwise kernels that no problem includes")
