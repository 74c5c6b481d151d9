"""With nothing tuned, calls at new lengths go to another of PyTorch's kernels. These are all the kinds that may."""

import random
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import pretune.torch
from pretune.torch.eager.attention.substitutes import DTYPES, HEAD_SIZES, substitute
from tests.support.pytorch import attention_kernels

pytestmark = pytest.mark.gpu
ORDERS = ((0, 2, 1, 3), (0, 1, 2, 3), (2, 0, 1, 3))  # of batch, heads, length and size in memory


def tensor(shape, order=ORDERS[0], dtype=torch.bfloat16, gap=0):
    stored = [shape[axis] for axis in order]
    whole = torch.randn(*stored[:-1], stored[-1] + gap, device="cuda", dtype=dtype)
    return whole[..., : shape[-1]].permute(*map(order.index, range(4)))


def random_call(rng, size, kernel, training):
    """Lengths are just past, on and short of the kernels' tiles."""
    dtype, batch, kv_heads = rng.choice(DTYPES), rng.randint(1, 3), rng.randint(1, 3)
    keys = rng.choice((2, 63, 64, 129, 193, 257, 300))
    q_len, masked = rng.choice((keys, keys, 1, 65)), kernel == "efficient"
    heads = kv_heads * (1 if masked else rng.choice((1, 4)))
    made = partial(tensor, dtype=dtype, gap=rng.choice((0, 8)))
    q = made((batch, heads, q_len, size), ORDERS[0] if masked and training else rng.choice(ORDERS))
    k, v = (made((batch, kv_heads, keys, size), rng.choice(ORDERS)) for _ in "kv")
    mask = None
    if masked:
        shape = (*(rng.choice((1, extent)) for extent in (batch, heads, q_len)), keys)
        mask = torch.rand(shape, device="cuda") < 0.7
        mask[..., 0] = True
        if not training and rng.random() < 0.5:
            mask = torch.randn(shape, device="cuda", dtype=dtype).masked_fill(~mask, -torch.inf)
        mask = rng.choice((mask, mask.expand(batch, heads, q_len, keys)))
    causal = not masked and q_len == keys and rng.random() < 0.5
    inputs = [each.requires_grad_(training) for each in (q, k, v)]
    return inputs, mask, causal, rng.choice((None, 0.07))


def both_passes(inputs, mask, causal, scale, dropout=0.0):
    y = sdpa(*inputs, mask, dropout, causal, scale=scale, enable_gqa=True)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y)
    return [y, *(torch.autograd.grad(y, inputs, dy) if y.requires_grad else ())]


@pytest.fixture
def at_new_lengths(monkeypatch):
    """Enabled, as if each call were one of many that never come again."""
    from pretune.torch.eager.attention import new_lengths

    inputs = [tensor((2, 4, 40, 64)) for _ in "qkv"]
    if attention_kernels(lambda: sdpa(*inputs)) != {"cudnn"}:
        pytest.skip("on this GPU, PyTorch does not choose cuDNN")
    monkeypatch.setattr(new_lengths.NewLengths, "is_one_of_many", lambda self, size: True)
    monkeypatch.setattr(new_lengths.Visits, "has_come_before", lambda self, calls: False)
    pretune.torch.enable(hand_back=False)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kernel", ["flash", "efficient"])
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_every_kind_that_is_allowed_is_right(size, kernel, training, at_new_lengths):
    rng = random.Random(f"{size} {kernel} {training}")
    for _ in range(12):
        inputs, mask, causal, scale = call = random_call(rng, size, kernel, training)
        assert substitute(training, *inputs, mask, 0.0, causal, scale) == kernel
        found = both_passes(*call)
        wide = [each.detach().double().requires_grad_(training) for each in inputs]
        with sdpa_kernel(SDPBackend.MATH):
            right = both_passes(wide, mask if mask is None or mask.dtype == torch.bool else mask.double(), *call[2:])
        for ours, theirs in zip(found, right, strict=True):
            assert (ours - theirs).abs().max() <= 4 * torch.finfo(ours.dtype).eps * max(1, theirs.abs().max())
    assert attention_kernels(partial(both_passes, *call)) == {kernel}


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
@pytest.mark.parametrize("seed", range(5))
def test_the_result_has_pytorchs_strides(seed, kernel, at_new_lengths):
    call = random_call(random.Random(seed), 64, kernel, training=False)
    (ours,) = both_passes(*call)
    pretune.torch.disable()
    (theirs,) = both_passes(*call)
    assert all(n == 1 or a == b for n, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_both_passes_drop_the_same_weights(size, kernel, at_new_lengths):
    """y is linear in v, so with dy = y the products <v, dv> and <y, y> are then equal."""
    (q, k, v), mask, causal, scale = random_call(random.Random(size), size, kernel, training=True)
    y = sdpa(q, k, v, mask, 0.5, causal, scale=scale, enable_gqa=True)
    (dv,) = torch.autograd.grad(y, v, y.detach())
    assert float((v.detach().float() * dv).sum() / y.detach().float().square().sum()) == pytest.approx(1, abs=0.03)


def test_other_kinds_stay_with_pytorchs_choice():
    def chosen(q, k=None, mask=None, dropout=0.0, training=False):
        k = q if k is None else k
        return substitute(training, q, k, k, mask, dropout, False, None)

    def everywhere(*shape):
        return torch.ones(shape[-1], dtype=torch.bool, device="cuda").expand(shape)

    q, long = tensor((2, 8, 129, 64)), tensor((20, 16, 4096, 64))
    assert chosen(q) == "flash" and chosen(q, mask=everywhere(129, 129)) == "efficient"
    assert chosen(q, tensor((2, 1, 129, 64)).expand(-1, 8, -1, -1), everywhere(129, 129)) is None
    assert chosen(tensor((1, 8, 129, 64)).expand(2, -1, -1, -1), q) is None
    assert chosen(long, mask=everywhere(20, 1, 1, 4096), dropout=0.5, training=True) is None
    assert chosen(tensor((1, 2, 67584, 64)), mask=everywhere(67584, 67584)) is None
    assert chosen(q, mask=everywhere(129, 129).to(q.dtype), training=True) is None
    assert chosen(tensor((2, 8, 129, 72))) is None


def test_an_order_of_the_programs_own_is_kept(at_new_lengths):
    inputs = [tensor((2, 4, 50, 64)) for _ in "qkv"]
    order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(order, set_priority=True):
        assert attention_kernels(lambda: sdpa(*inputs)) == {"efficient"}
    assert attention_kernels(lambda: sdpa(*inputs)) == {"flash"}
