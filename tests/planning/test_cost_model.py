"""Properties of the GEMM tile choice, the cache blocking and the Winograd cost model that hold on every CPU."""

import itertools
import math

import pytest

from fastconv.microkernels.winograd import POINT_COUNT, TILE_SIDE
from fastconv.planning import gemm, winograd
from fastconv.runtime.cpu import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES, LANES, REGISTER_COUNT, VECTOR_BYTES


@pytest.mark.parametrize("tile", gemm.GEMM_TILES + gemm.DOT_PRODUCT_TILES + gemm.DEPTHWISE_TILES)
def test_tile_leaves_registers_for_its_operands(tile):
    assert math.prod(tile) + min(tile) + 1 <= REGISTER_COUNT


def test_selected_tile_is_within_the_tie_margin_of_the_fastest():
    for sizes in itertools.product([1, 3, 7, 48, 1000], [1, 2, 3, 5, 13, 64], [1, 27, 576]):
        cycles_by_tile = {tile: gemm.select_tile(*sizes, (tile,))[0] for tile in gemm.GEMM_TILES}
        cycles, tile = gemm.select_tile(*sizes, gemm.GEMM_TILES)
        assert cycles_by_tile[tile] <= cycles <= 1.03 * min(cycles_by_tile.values())
        assert cycles > math.prod(sizes) / 2  # the bound of two FMAs a cycle


def test_single_row_or_column_selects_a_tile_without_waste():
    assert gemm.select_tile(1, 800, 100, gemm.GEMM_TILES)[1][0] == 1
    assert gemm.select_tile(800, 1, 100, gemm.GEMM_TILES)[1][1] == 1


def test_earlier_tile_wins_a_tie():
    for tiles in itertools.permutations([(6, 4), (12, 2)]):
        assert gemm.select_tile(24, 8, 100, tiles)[1] == tiles[0]


@pytest.mark.parametrize("k", [1, 9, 144, 145, 577, 4608, 100_003])
def test_kc_gives_the_fewest_passes_that_fit_the_cache(k):
    for _, nr in gemm.GEMM_TILES:
        max_kc = gemm.PANEL_BYTES // (nr * VECTOR_BYTES)
        kc = gemm.select_kc(k, nr)
        assert kc <= max_kc and math.ceil(k / kc) == math.ceil(k / max_kc)
        assert gemm.select_kc(k, nr, has_adjacent_rows=True) <= min(kc, L1_BYTES // CACHE_LINE_BYTES)
    assert gemm.select_dot_product_kc(4, k) * 4 * VECTOR_BYTES <= L2_BYTES


def test_kc_is_positive_for_an_empty_sum():
    assert gemm.select_kc(0, 1) == gemm.select_dot_product_kc(1, 0) == 1


@pytest.mark.parametrize("kernel_size, output_side", [(3, 4), (4, 3), (5, 2)])
def test_output_tile_side(kernel_size, output_side):
    assert winograd.get_output_tile_side(kernel_size) == output_side


def test_1d_transform_is_cheaper_than_2d():
    assert 0 < winograd.get_transform_cycles(TILE_SIDE) < winograd.get_transform_cycles(POINT_COUNT)


@pytest.mark.parametrize("in_channels, expected", [(1, False), (64, True), (512, True)])
def test_winograd_needs_enough_channels_to_be_faster(in_channels, expected):
    winograd_cycles = winograd.estimate_tile_cycles(POINT_COUNT, 1, in_channels, 64, LANES)
    direct_cycles = gemm.estimate_gemm_cycles(4 * 4 * 64 // LANES, 3 * 3 * in_channels)
    assert winograd.is_winograd_faster(winograd_cycles, direct_cycles) == expected


def test_direct_convolution_wins_a_near_tie():
    assert not winograd.is_winograd_faster(99, 100)


def test_weight_vectors_round_the_output_channels_up():
    assert winograd.count_weight_vectors(36, 2, 5, 17, 16) == 36 * 2 * 5 * 2


def test_domain_strides_are_odd_vector_counts_without_overlap():
    for tile_count, channels, lanes in itertools.product([1, 2, 48, 49], [1, 16, 17, 64, 256], [4, 8, 16]):
        point_stride, tile_stride = winograd.get_domain_strides(tile_count, channels, lanes)
        assert channels <= tile_stride < channels + 2 * lanes
        assert 0 <= point_stride - tile_count * tile_stride <= lanes
        assert point_stride % (2 * lanes) == tile_stride % (2 * lanes) == lanes
