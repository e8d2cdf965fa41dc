"""Checks that input for inference matches the training data: columns, shape, scale and polarity."""

from numpy.typing import ArrayLike

from fastconv.graph import Preprocessing, Shape
from fastconv.training.arrays import Array, compute_finite_range, to_sample_array
from fastconv.training.dataframes import select_columns
from fastconv.training.distributed import SINGLE_PROCESS, ProcessGroup
from fastconv.training.pixel_scale import check_scale, get_pixel_range, is_known_scale
from fastconv.training.polarity import check_polarity


class InputValidator:
    def __init__(self, input_shape: Shape, preprocessing: Preprocessing, feature_names: list[str] | None) -> None:
        self.feature_names = feature_names
        self.shapes = tuple(dict.fromkeys((preprocessing.raw_shape or input_shape, input_shape)))  # accepted ones
        self.pixel_range = get_pixel_range(preprocessing, input_shape)
        self._preprocessing = preprocessing

    def validate_samples(
        self, x: ArrayLike, *, require_finite: bool = True, name: str = "x", group: ProcessGroup = SINGLE_PROCESS
    ) -> Array:
        """x as (N, *shape) for one of `shapes`. Without `require_finite`, NaN propagates to the outputs."""
        x = to_sample_array(select_columns(x, self.feature_names, name), self.shapes)
        expected_range = self.pixel_range if x.size else None
        may_be_non_finite = require_finite and x.dtype.kind == "f"
        if may_be_non_finite or (expected_range is not None and not is_known_scale(x, expected_range)):
            value_range = compute_finite_range(x, name, group) if require_finite else (float(x.min()), float(x.max()))
            if expected_range is not None:
                check_scale(x, value_range, self._preprocessing)
        check_polarity(x, self._preprocessing)
        return x
