"""How many blocks Hopper's SMs hold at once."""

from pretune.schema.tensor import round_up

HOPPER_SMS = 132
_REGISTERS, _MOST_OF_A_THREAD = 1 << 16, 255  # of an SM
_OTHER_REGISTERS = 48  # a thread's, besides those for its data


def blocks_by_registers(threads: int, for_data: int) -> int:
    """On one SM. It is 0 if a thread would need more than it can have."""
    registers = for_data + _OTHER_REGISTERS
    return _REGISTERS // registers // round_up(threads, 32) if registers <= _MOST_OF_A_THREAD else 0


def parts_of_a_slice(tiles: int, slices: int, resident: int = 1) -> int:
    """The blocks that share its tiles. Each stays resident, and takes tile after tile."""
    return max(1, min(tiles, HOPPER_SMS * resident // slices))
