"""Hopper's warpgroup product, spelled for wgmma.cu."""

from pretune.schema.dtypes import FP8, itemsize


def wgmma(rows_dtype: str, columns_dtype: str, columns: int, *, transposed: bool = False) -> dict[str, object]:
    """Of 64 rows, with both factors in shared memory. Unless they are `transposed`, a line there runs along k."""
    count = columns // 2
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // itemsize(rows_dtype)}.f32.{rows_dtype}.{columns_dtype}"
    sums = ", ".join(f"%{place}" for place in range(count))
    signs_and_ways = "1, 1" if rows_dtype in FP8 else f"1, 1, {transposed:d}, {transposed:d}"
    adds = f".reg .pred adds; setp.ne.u32 adds, %{count + 2}, 0;"
    return {
        "SUMS": count,
        "WGMMA": f'"{{ {adds} {name} {{{sums}}}, %{count}, %{count + 1}, adds, {signs_and_ways}; }}"',
        "ACCUMULATORS": ", ".join(f'"+f"(sums[{place}])' for place in range(count)),
    }
