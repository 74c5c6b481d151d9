"""Run a convolution as one GEMM over its input's patches.

A 1x1 convolution needs no copy, and one whose filter equals its stride needs one gather. Where patches overlap the
gather multiplies the input, which pays only for very few channels, or for so few pixels that the filter outweighs them.
"""

from math import prod
from typing import Any

from pretune.backends.staging import IndexMap, Nesting, Variants, by_name, least_padding, per_vector, staged
from pretune.backends.steps import Access, Index, Recipe, at, counters, flatten
from pretune.schema.conv import Conv
from pretune.schema.gemm import Gemm

NESTING = Nesting(later=True)
_EPILOGUES = {(True, "identity"): "bias", (True, "relu"): "relu_bias", (False, "relu"): "relu"}
_LONGEST_OVERLAPPING_PATCH, _FEW_PIXELS = 256, 256


def is_valid(problem: Conv, per_sample: int) -> bool:
    if problem.groups > 1 or prod(problem.output) // problem.output[1] >= 2**31 or per_sample not in (0, 1):
        return False
    if problem.direction == "backward_data":  # each element of x is written once, by at most one patch
        plain = set(problem.dilation) == {1} and not any(map(any, problem.padding)) and not problem.fused
        pointwise = problem.weight[2:] == problem.stride == (1,) * len(problem.stride)
        if not (plain and _are_apart(problem)) or (problem.accumulate and not pointwise):
            return False
    if per_sample:  # the filter times each sample's patches, which leaves y where it is
        return problem.layout == "channels_first" and problem.direction != "backward_filter" and not problem.fused
    return not problem.fused or ((problem.bias, problem.activation) in _EPILOGUES and not problem.residual)


def variants(problem: Conv) -> Variants:
    few_pixels = prod(problem.output) // problem.output[1] <= _FEW_PIXELS
    if _are_apart(problem) or prod(problem.weight[1:]) <= _LONGEST_OVERLAPPING_PATCH or few_pixels:
        yield from ({"per_sample": 0}, {"per_sample": 1})


def _are_apart(problem: Conv) -> bool:
    return all(taps <= step for taps, step in zip(problem.weight[2:], problem.stride, strict=True))


def recipe(problem: Conv, per_sample: int) -> Recipe:
    form = _Form(problem, bool(per_sample))
    return staged(
        problem, form.inner, {form.roles["x"]: form.x(), form.roles["w"]: form.w(), form.roles["y"]: form.y()}
    )


class _Form:
    """x becomes a matrix of pixels by patch elements, w of filters by patch elements, y of pixels by filters."""

    def __init__(self, problem: Conv, per_sample: bool) -> None:
        self.problem, self.per_sample = problem, per_sample
        self.channel_axis = 0 if problem.layout == "channels_first" else len(problem.weight) - 2
        self.patch = self._in_memory_order(problem.weight[1], list(problem.weight[2:]))
        self.padded = least_padding(self.patch, per_vector(problem.dtype), range(len(self.patch)))
        batch = problem.input[0] if per_sample else 1
        size = {"p": prod(problem.output) // problem.output[1] // batch, "e": prod(self.padded), "f": problem.weight[0]}
        # For a, b and d: the tensor, and its rows and columns as pixels, elements and filters.
        self.axes = {
            ("forward", False): {"x": "pe", "w": "ef", "y": "pf"},
            ("backward_data", False): {"y": "pf", "w": "fe", "x": "pe"},
            ("backward_filter", False): {"y": "fp", "x": "pe", "w": "fe"},
            ("forward", True): {"w": "fe", "x": "ep", "y": "fp"},
            ("backward_data", True): {"w": "ef", "y": "fp", "x": "ep"},
        }[problem.direction, per_sample]
        self.roles = dict(zip(self.axes, "abd", strict=True))
        a, b, _ = self.axes.values()
        self.inner = Gemm(
            dtype=problem.dtype,
            m=size[a[0]],
            n=size[b[1]],
            k=size[a[1]],
            trans_a=a == "ef" or problem.direction == "backward_filter",
            trans_b=b == "ef",
            batch=batch,
            stride_a=0,
            epilogue=_EPILOGUES.get((problem.bias, problem.activation), "none"),
            accumulate=problem.accumulate,
            sm_count=problem.sm_count,
        )

    def x(self) -> IndexMap:
        problem, rank = self.problem, len(self.problem.stride)
        pixels, patch = problem.output[2:], self.padded
        written = problem.direction == "backward_data"
        if written:  # cover all of x, with zeros where no patch reaches
            pixels = tuple(-(-size // step) for size, step in zip(problem.input[2:], problem.stride, strict=True))
            patch = tuple(self._in_memory_order(problem.weight[1], list(problem.stride)))
        extents = (problem.input[0], *pixels, *patch)
        n, *rest = counters(extents)
        pixel, element = rest[:rank], rest[rank:]
        channel, taps = self._apart(element)
        axes = zip(pixel, problem.stride, taps, problem.dilation, problem.padding, strict=True)
        outer = at(by_name(problem)["x"], n, channel, *(p * step + t * gap - pad[0] for p, step, t, gap, pad in axes))
        inner = self._inner("x", n, pixel, e=flatten(element, self.padded))
        real = [*zip(element, self.patch, strict=True), *zip(pixel, problem.output[2:], strict=True)]
        return (
            IndexMap(extents, outer, inner.within(*real)) if written else IndexMap(extents, outer.within(*real), inner)
        )

    def w(self) -> IndexMap:
        extents = (self.problem.weight[0], *self.padded)
        k, *element = counters(extents)
        channel, taps = self._apart(element)
        inner = self._inner("w", k * 0, [k * 0] * len(taps), e=flatten(element, self.padded), f=k)
        return IndexMap(extents, at(by_name(self.problem)["w"], k, channel, *taps), inner)

    def y(self) -> IndexMap:
        n, k, *pixel = counters(self.problem.output)
        return IndexMap(
            self.problem.output, at(by_name(self.problem)["y"], n, k, *pixel), self._inner("y", n, pixel, f=k)
        )

    def _inner(self, tensor: str, n: Index, pixel: list[Index], **index: Index) -> Access:
        index["p"] = flatten([n * (not self.per_sample), *pixel], (1, *self.problem.output[2:]))
        return at(by_name(self.inner)[self.roles[tensor]], n * self.per_sample, *(index[a] for a in self.axes[tensor]))

    def _in_memory_order(self, channel: Any, taps: list[Any]) -> list[Any]:
        return [*taps[: self.channel_axis], channel, *taps[self.channel_axis :]]

    def _apart(self, element: list[Index]) -> tuple[Index, list[Index]]:
        return element[self.channel_axis], element[: self.channel_axis] + element[self.channel_axis + 1 :]
