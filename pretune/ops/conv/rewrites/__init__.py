"""The rewrites of a convolution."""

from types import ModuleType

from pretune.ops.conv.rewrites import (
    flip,
    layout,
    merge_groups,
    pad_channels,
    pad_input,
    patches,
    realign,
    space_to_depth,
    split_batch,
    split_space,
    unfuse,
)

REWRITES: list[ModuleType] = [
    split_batch,
    unfuse,
    realign,
    layout,
    split_space,
    pad_input,
    space_to_depth,
    patches,
    pad_channels,
    flip,
    merge_groups,
]
