"""ATen's interpolation."""


def operator_name(mode: str, axes: int) -> str:
    """Of the forward pass."""
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    return {"nearest": "upsample_nearest", "nearest_exact": "_upsample_nearest_exact", "linear": f"upsample_{linear}"}[
        mode
    ] + f"{axes}d"
