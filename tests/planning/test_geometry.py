"""Window geometry against an enumeration of the windows."""

import itertools
import math

import pytest

from fastconv.planning.geometry import get_padded_size, get_same_padding, get_span, locate_output, make_axis

# (input_size, kernel_size, stride, dilation)
WINDOWS = list(itertools.product([1, 2, 5, 8, 13], [1, 2, 3, 5], [1, 2, 3, 4], [1, 2, 3]))
PADDINGS = [(0, 0), (1, 1), (0, 3), (4, 1)]


def enumerate_windows(input_size, kernel_size, stride, dilation, before, after):
    """For each window that fits in the padded input, the input index of each tap. Padding is out of range."""
    positions = range(-before, input_size + after)
    windows = (positions[start::dilation][:kernel_size] for start in range(0, len(positions), stride))
    return [window for window in windows if len(window) == kernel_size]


@pytest.mark.parametrize("padding", PADDINGS)
def test_axis_sizes_match_the_enumerated_windows(padding):
    for window in WINDOWS:
        axis = make_axis(*window, *padding)
        windows = enumerate_windows(*window, *padding)
        assert axis[:-1] == (*window, *padding)
        assert get_padded_size(axis) == window[0] + sum(padding)
        assert max(0, axis.output_size) == len(windows), axis
        assert all(taps[-1] - taps[0] + 1 == get_span(axis.kernel_size, axis.dilation) for taps in windows), axis


def test_default_axis_is_the_identity():
    assert make_axis(7) == (7, 1, 1, 1, 0, 0, 7)


def test_same_padding_is_the_minimum_that_gives_one_output_per_stride():
    for window in WINDOWS:
        input_size, _, stride, _ = window
        output_size = math.ceil(input_size / stride)
        min_total = next(total for total in range(99) if len(enumerate_windows(*window, 0, total)) == output_size)
        before, after = get_same_padding(*window)
        assert before + after == min_total and after - before in (0, 1), window


@pytest.mark.parametrize("padding", PADDINGS)
def test_locate_output_inverts_the_windows(padding):
    for window in WINDOWS:
        axis = make_axis(*window, *padding)
        expected = {
            (input_index, tap): output_index
            for output_index, taps in enumerate(enumerate_windows(*window, *padding))
            for tap, input_index in enumerate(taps)
            if input_index in range(axis.input_size)
        }
        actual = {}
        for input_index, tap in itertools.product(range(axis.input_size), range(axis.kernel_size)):
            is_read, output_index = locate_output(axis, input_index, tap)
            assert locate_output(axis, input_index + axis.stride, tap) == (is_read, output_index + 1)
            if is_read and output_index in range(axis.output_size):
                actual[input_index, tap] = output_index
        assert actual == expected, axis
