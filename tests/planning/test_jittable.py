"""Every planning function gives the same result in compiled code as in the interpreter."""

import inspect
import itertools

import pytest
from numba import njit

import fastconv.planning.jittable  # noqa: F401
from fastconv.planning import gemm, geometry, winograd

SIZES = 1, 7, 48, 1001
SMALL_SIZES = 1, 2, 5
AXES = geometry.make_axis(9, 3, 2, 1, 1, 0), geometry.make_axis(20, 5, 3, 2, 0, 4)
WINOGRAD_ARGUMENTS = (6, 36), SMALL_SIZES, SIZES, SIZES, (8, 16)

# The values to try for each parameter.
ARGUMENTS = {
    geometry.get_span: (SMALL_SIZES,) * 2,
    geometry.get_padded_size: (AXES,),
    geometry.make_axis: (SIZES, *(SMALL_SIZES,) * 3, (0, 3), (0, 1)),
    geometry.get_same_padding: ((0, *SIZES), *(SMALL_SIZES,) * 3),
    geometry.locate_output: (AXES, range(9), range(3)),
    gemm.select_tile: (SIZES, SIZES, (0, *SIZES), (gemm.GEMM_TILES,), (False, True)),
    gemm.select_kc: ((0, *SIZES), SMALL_SIZES, (False, True)),
    gemm.select_dot_product_kc: (SIZES, SIZES),
    gemm.estimate_gemm_cycles: (SIZES, (9.0, 10 / 9)),
    winograd.get_output_tile_side: ((3, 4, 5),),
    winograd.get_transform_cycles: ((6, 36),),
    winograd.estimate_tile_cycles: WINOGRAD_ARGUMENTS,
    winograd.count_weight_vectors: WINOGRAD_ARGUMENTS,
    winograd.is_winograd_faster: ((89.0, 90.0, 91.0), (100.0,)),
    winograd.get_domain_strides: (SIZES, SIZES, (8, 16)),
}
FUNCTIONS = [
    function
    for module in (gemm, geometry, winograd)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_compiled_result_equals_interpreted(function):
    call_compiled = njit(lambda arguments: function(*arguments))
    for arguments in itertools.product(*ARGUMENTS[function]):
        assert call_compiled(arguments) == function(*arguments), arguments


def test_default_arguments_apply_in_compiled_code():
    def call_with_defaults(size):
        return geometry.make_axis(size), gemm.select_tile(size, 3, 9, gemm.GEMM_TILES), gemm.select_kc(size, 2)

    assert njit(call_with_defaults)(1001) == call_with_defaults(1001)
