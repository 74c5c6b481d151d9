"""Cross entropy in one pass over the logits in each direction. A tile is [indices, classes].

Where rows of logits do not start on whole vectors of RAGGED elements, their whole vectors are taken as such, and the
few elements at both ends apart. `positions` is None for one.
"""

import triton
import triton.language as tl

from pretune.backends.triton.tiles import load, load_or, program

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _rows(index: tl.tensor, classes: int, positions: int, RAGGED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each index, the offset of its first logit and of its first whole vector, and the classes in whole vectors."""
    base = index * classes if positions is None else index // positions * (classes * positions) + index % positions
    start, length = base, classes
    if RAGGED:
        start = tl.cdiv(base, RAGGED) * RAGGED
        length = (base + classes - start) // RAGGED * RAGGED
    return base, start, length


@triton.jit
def _ends(head: tl.tensor, length: tl.tensor, classes: int, RAGGED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The classes before and after the whole vectors, and their mask."""
    lane = tl.arange(0, 2 * RAGGED)[None, :]
    klass = tl.where(lane < head, lane, lane + length)
    return klass, klass < classes


@triton.jit
def _target(
    target: tl.tensor, weight: tl.tensor, index: tl.tensor, real: tl.tensor, classes: int, ignore_index: float
) -> tuple[tl.tensor, ...]:
    """Each index's class, whether it counts, and that class's weight."""
    klass = tl.load(target + index, real, 0)
    counts, is_class = real & (klass != ignore_index.to(tl.int64)), (klass >= 0) & (klass < classes)
    tl.device_assert(is_class | ~counts, "cross_entropy: a target is out of bounds")
    klass = tl.where(counts & is_class, klass, 0).to(tl.int32)
    return klass, counts, load_or(weight, klass, real, 1.0)


@triton.jit
def cross_entropy(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, loss: tl.tensor, stats: tl.tensor, sums: tl.tensor,
    ignore_index: float, label_smoothing: float, indices: int, classes: int, positions: int, SMOOTHING: tl.constexpr,
    RAGGED: tl.constexpr, TILE_I: tl.constexpr, TILE_C: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """For a reduction, each program leaves two `sums`: of its losses and of its weights."""
    index = program(WIDE) * TILE_I + tl.arange(0, TILE_I)[:, None]
    real, stride = index < indices, 1 if positions is None else positions
    base, start, length = _rows(index, classes, positions, RAGGED)
    klass, counts, own = _target(target, weight, index, real, classes, ignore_index)
    chosen = load(logits + base + klass * stride, real)
    origin = tl.where(tl.abs(chosen) < -_LOWEST, chosen, 0)  # the sum of logits is taken from near them
    highest, masses = tl.full((TILE_I, TILE_C), _LOWEST, tl.float32), tl.zeros((TILE_I, TILE_C), tl.float32)
    weighted, weights = tl.zeros((TILE_I, TILE_C), tl.float32), tl.zeros((TILE_I, TILE_C), tl.float32)
    for first in range(0, classes, TILE_C):
        column = first + tl.arange(0, TILE_C)[None, :]
        mask = real & (column < length)
        values = load(logits + start + column * stride, mask, -float("inf"))
        rise = values - highest
        ratio = tl.exp(-tl.abs(rise))  # one exponential rescales either the sum or the new term
        highest, masses = tl.where(rise > 0, values, highest), tl.where(rise > 0, masses * ratio + 1, masses + ratio)
        if SMOOTHING:
            shares = tl.where(mask, load_or(weight, start - base + column, mask, 1.0), 0)
            weighted, weights = weighted + tl.where(mask, shares * (values - origin), 0), weights + shares
    top, mass = tl.max(highest, 1, keep_dims=True), 0.0
    summed, total = tl.sum(weighted, 1, keep_dims=True), tl.sum(weights, 1, keep_dims=True)
    if RAGGED:
        end, at_end = _ends(start - base, length, classes, RAGGED)
        others = load(logits + base + end, real & at_end, -float("inf"))
        top = tl.maximum(top, tl.max(others, 1, keep_dims=True))
        mass = tl.sum(tl.exp(others - top), 1, keep_dims=True)
        their = tl.where(at_end, load_or(weight, end, at_end, 1.0), 0)
        summed += tl.sum(tl.where(at_end, their * (others - origin), 0), 1, keep_dims=True)
        total += tl.sum(their, 1, keep_dims=True)
    log_sum = tl.log(mass + tl.sum(masses * tl.exp(highest - top), 1, keep_dims=True))
    lost, given = own * (top - chosen + log_sum), own
    if SMOOTHING:
        share = label_smoothing.to(tl.float32)
        lost = (1 - share) * lost + share / classes * (total * (top - origin + log_sum) - summed)
        given = (1 - share) * own + share / classes * total
    tl.store(stats + index, top, real)
    tl.store(stats + indices + index, log_sum, real)
    tl.store(stats + indices + indices + index, given, real)
    if sums is None:
        tl.store(loss + index, tl.where(counts, lost, 0), real)
    else:
        tl.store(sums + 2 * program(WIDE), tl.sum(tl.where(counts, lost, 0)))
        tl.store(sums + 2 * program(WIDE) + 1, tl.sum(tl.where(counts, own, 0)))


@triton.jit
def cross_entropy_sum(sums: tl.tensor, loss: tl.tensor, total: tl.tensor, programs: int, TILE: tl.constexpr) -> None:
    losses, weights = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, programs, TILE):
        at = first + tl.arange(0, TILE)
        losses, weights = losses + load(sums + 2 * at, at < programs), weights + load(sums + 2 * at + 1, at < programs)
    if total is None:
        tl.store(loss, tl.sum(losses))
    else:
        tl.store(loss, tl.sum(losses) / tl.sum(weights))
        tl.store(total, tl.sum(weights))


@triton.jit
def _slopes(
    logits: tl.tensor,
    dlogits: tl.tensor,
    weight: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    row: tl.tuple,
    SMOOTHING: tl.constexpr,
) -> None:
    klass, top, log_sum, given, own, others = row
    slopes = tl.exp(load(logits + at, mask) - top - log_sum) * given - tl.where(column == klass, own, 0)
    if SMOOTHING:
        slopes -= others * load_or(weight, column, mask, 1.0)
    tl.store(dlogits + at, slopes, mask)


@triton.jit
def cross_entropy_gradient(
    logits: tl.tensor, target: tl.tensor, weight: tl.tensor, dloss: tl.tensor, stats: tl.tensor, total: tl.tensor,
    dlogits: tl.tensor, ignore_index: float, label_smoothing: float, indices: int, classes: int, positions: int,
    part_size: int, REDUCED: tl.constexpr, SMOOTHING: tl.constexpr, RAGGED: tl.constexpr, TILE_I: tl.constexpr,
    TILE_C: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    parts = tl.cdiv(classes, part_size)
    part, index = program(WIDE) % parts, program(WIDE) // parts * TILE_I + tl.arange(0, TILE_I)[:, None]
    real, stride = index < indices, 1 if positions is None else positions
    base, start, length = _rows(index, classes, positions, RAGGED)
    klass, counts, own = _target(target, weight, index, real, classes, ignore_index)
    slope = tl.load(dloss).to(tl.float32) if REDUCED else load(dloss + index, real)
    if total is not None:
        slope /= tl.load(total)
    slope, share = tl.where(counts, slope, 0), label_smoothing.to(tl.float32) if SMOOTHING else 0.0
    top, log_sum = load(stats + index, real), load(stats + indices + index, real)
    given = load(stats + indices + indices + index, real)
    row = (klass, top, log_sum, slope * given, slope * own * (1 - share), slope * share / classes)
    for first in range(part * part_size, tl.minimum((part + 1) * part_size, classes), TILE_C):
        column = first + tl.arange(0, TILE_C)[None, :]
        mask = real & (column < length)
        _slopes(logits, dlogits, weight, start + column * stride, mask, start - base + column, row, SMOOTHING)
    if RAGGED and part == 0:
        end, at_end = _ends(start - base, length, classes, RAGGED)
        _slopes(logits, dlogits, weight, base + end, real & at_end, end, row, SMOOTHING)
