"""The reference of a GEMM."""

import numpy as np

from pretune.backends.numpy.steps import gelu_slope
from pretune.backends.profiler import Array, Contraction
from pretune.backends.steps import at, counters
from pretune.ops.product_reference import ProductReference
from pretune.ops.reference import Expected, Pointers
from pretune.schema.gemm import EPILOGUES, Gemm
from pretune.schema.tensor import Operand


class GemmReference(ProductReference[Gemm]):
    @property
    def contraction(self) -> Contraction:
        problem, (batch, row, column, k) = self.problem, counters(range(4))
        factors = (at(self.operands["a"], batch, row, k), at(self.operands["b"], batch, k, column))
        return Contraction((problem.batch, problem.m, problem.n), (problem.k,), factors)

    def random_values(self, operand: Operand, rng: np.random.Generator) -> Array | None:
        if operand.dtype == "u8":
            return np.arange(256)
        if operand.name.startswith("scale_"):
            return rng.uniform(0.7, 1.4, min(operand.size, 256)) * float(self.cost**-0.25)
        return super().random_values(operand, rng)

    def summing_error(self, terms: int) -> float:
        """FP8's tensor cores drop a sum's low bits at each step, always towards zero."""
        return super().summing_error(terms) + self.problem.fast_accum * terms * 2.0**-18

    def expected(self, pointers: Pointers, points: Array) -> dict[str, Expected]:
        epilogue, index = EPILOGUES[self.problem.epilogue], np.unravel_index(points, self.problem.result.shape)
        places = zip(("scale_a", "scale_b"), (each * self.problem.row_scales for each in index[1:]), strict=True)
        scales = [self.read(pointers, name, (place,)) for name, place in places if name in self.operands]
        addends = [self.read(pointers, "bias", index[2:])] if epilogue.bias else []
        argument = self.argument(pointers, points, addends, np.prod(scales, axis=0))
        value, error = self.activated(argument, epilogue.activation)
        if epilogue.activation.startswith("d"):
            aux = self.read(pointers, "aux", index)
            return {"d": self.rounded(value * (aux if epilogue.activation == "drelu" else gelu_slope(aux)), error)}
        if epilogue.activation == "relu":
            either = np.abs(argument.values) <= argument.tolerance  # so near zero that rounding decides the mask's bit
            argument = Expected((argument.values > 0) * 1.0, either * 1.0)
        return {"d": self.rounded(value, error)} | ({"aux": argument} if epilogue.aux else {})

    def expected_whole(self, pointers: Pointers) -> dict[str, Expected]:
        name = EPILOGUES[self.problem.epilogue].gradient_of
        if name is None:
            return {}
        source, (batch, kept, summed) = self.operands[name], counters(range(3))
        access, (batches, length, terms) = at(source, batch, kept, summed), source.shape
        if name != "a":
            access, (batches, terms, length) = at(source, batch, summed, kept), source.shape
        sums = Contraction((batches, length), (terms,), (access,))
        value, norm = self.profiler.contract(sums, pointers, np.arange(batches * length))
        return {"bias_grad": Expected(value, self.summing_error(terms) * (norm + np.abs(value)))}

    def read(self, pointers: Pointers, name: str, index: tuple[Array, ...]) -> Array:
        """A mask's elements are its bits."""
        if self.operands[name].dtype != "u8":
            return super().read(pointers, name, index)
        batch, row, column = index
        bits: Array = super().read(pointers, name, (batch, row, column // 8)).astype(int) >> column % 8 & 1
        return bits


REFERENCE = GemmReference
