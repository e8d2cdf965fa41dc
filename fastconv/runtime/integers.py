"""Integer rounding. These functions are plain Python, and jit.py makes them callable from compiled code."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def get_even_part_size(total: int, max_size: int) -> int:
    """The size of the fewest equal parts, each of at most `max_size`, that cover `total`."""
    part_count = max(1, ceil_div(total, max_size))
    return max(1, ceil_div(total, part_count))
