import itertools

import numpy as np
import pytest

from pretune.schema.calls import (
    Strided,
    conv_call,
    gemm_call,
    looks_channels_last,
    pointer_alignment,
    torch_conv_layout,
)
from pretune.schema.errors import BadInput
from pretune.schema.gemm import Gemm
from tests.support.programs import need_module


@pytest.fixture
def torch():
    return need_module("torch")


def of_array(array):
    return Strided(array.shape, [stride // array.itemsize for stride in array.strides])


def of_tensor(tensor):
    return Strided(tuple(tensor.shape), tensor.stride())


def views(rows, columns):
    """Views that BLAS can take without a copy."""
    yield np.empty((rows, columns))
    yield np.empty((columns, rows)).T
    yield np.empty((rows, columns + 3))[:, :columns]
    yield np.empty((columns, rows + 3))[:, :rows].T
    yield np.empty((2, rows, columns))
    yield np.empty((rows, 2, columns)).transpose(1, 0, 2)
    yield np.broadcast_to(np.empty((rows, columns)), (2, rows, columns))


@pytest.mark.parametrize(("m", "n", "k"), list(itertools.product((1, 3), (1, 4), (1, 5))))
def test_a_gemm_call_addresses_the_callers_memory(m, n, k):
    for a, b in itertools.product(views(m, k), views(k, n)):
        problem = gemm_call(of_array(a), of_array(b), dtype="f64")
        assert (problem.m, problem.n, problem.k) == (m, n, k)
        for operand, array in zip(problem.operands(), (a, b), strict=False):
            assert operand.laid_out_as(of_array(np.broadcast_to(array, operand.shape)).strides)


@pytest.mark.parametrize("a", [np.empty((3, 10))[:, ::2], np.empty((3, 5))[::-1], np.broadcast_to(np.empty(5), (3, 5))])
def test_strides_that_blas_cannot_express_count_as_packed(a):
    problem = gemm_call(of_array(a), of_array(np.empty((5, 4))), dtype="f64")
    assert problem == Gemm(dtype="f64", m=3, n=4, k=5)
    assert not problem.operands()[0].laid_out_as([0, *of_array(a).strides])


@pytest.mark.parametrize(("a", "b"), [((3, 5), (4, 4)), ((2, 3, 5), (4, 5, 4)), ((5,), (5, 4))])
def test_shapes_that_do_not_multiply(a, b):
    with pytest.raises(BadInput, match="cannot multiply"):
        gemm_call(of_array(np.empty(a)), of_array(np.empty(b)), dtype="f32")


def test_alignment_is_that_of_the_worst_pointer():
    assert [pointer_alignment(*each) for each in [(), (512, 0), (512, 1032), (256, 6, 4), (7,)]] == [16, 16, 8, 2, 1]


def test_a_transposed_layer_is_the_data_gradient_of_its_mirror():
    layer = {"dtype": "f16", "transposed": True, "stride": 2, "padding": 1, "output_padding": [1], "groups": 2}
    problems = [
        conv_call(each, (2, 8, 9, 10), (8, 3, 3, 3), **layer) for each in ("output", "grad_input", "grad_weight")
    ]
    assert [problem.direction for problem in problems] == ["backward_data", "forward", "backward_filter"]
    assert {(problem.input, problem.output) for problem in problems} == {((2, 6, 18, 20), (2, 8, 9, 10))}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_result_shapes_are_pytorchs(torch, axes, transposed):
    for stride, padding, dilation, groups in itertools.product((1, 3), (0, 2), (1, 2), (1, 2)):
        x = torch.zeros(2, 4, *(7, 8, 9)[:axes])
        w = torch.zeros(*((4, 6 // groups) if transposed else (6, 4 // groups)), *(3, 2, 1)[:axes])
        window = {"stride": [stride] * axes, "padding": [padding] * axes, "dilation": [dilation] * axes}
        window |= {"transposed": transposed, "output_padding": [(stride - 1) * transposed] * axes, "groups": groups}
        y = torch.convolution(x, w, None, **window)
        for computes, result in (("output", y), ("grad_input", x), ("grad_weight", w)):
            problem = conv_call(computes, x.shape, w.shape, dtype="f32", **window)
            assert problem.operands()[2].shape == result.shape


@pytest.mark.parametrize("axes", [4, 5])
def test_channels_last_is_judged_as_pytorch_judges_it(torch, axes):
    last = torch.channels_last if axes == 4 else torch.channels_last_3d
    for shape, order in itertools.product(itertools.product((1, 3), repeat=axes), itertools.permutations(range(axes))):
        tensor = torch.zeros([shape[axis] for axis in order]).permute(*np.argsort(order).tolist())
        # Nearest upsampling gives its result the format that the tensor's suggest_memory_format() names.
        grown = torch.nn.functional.interpolate(tensor, size=[4] * (axes - 2))
        if shape[1] > 1:
            assert looks_channels_last(of_tensor(tensor)) == grown.is_contiguous(memory_format=last), tensor.stride()


def test_a_convolution_runs_channels_last_if_either_factor_is(torch):
    formats = (torch.contiguous_format, torch.channels_last)
    for taps, x_format, w_format in itertools.product((1, 3), formats, formats):
        x = torch.zeros(2, 8, 6, 6).to(memory_format=x_format)
        w = torch.zeros(4, 8, taps, taps).to(memory_format=w_format)
        layout = torch_conv_layout(of_tensor(x), of_tensor(w), "f32")
        problem = conv_call("output", x.shape, w.shape, dtype="f32", layout=layout)
        assert problem.operands()[2].laid_out_as(torch.conv2d(x, w).stride())
