"""Validated samples with their targets and weights, in the form that the executor takes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv.errors import FastconvError, ShapeError
from fastconv.training.arrays import Array, compute_finite_range, to_numeric_array
from fastconv.training.objective import Label, Objective

type ClassWeight = Mapping[Label, float] | ArrayLike | str | None


class SampleSet(NamedTuple):
    """The samples at `indices`, or all of them. x is the user's own array, so a split copies no sample."""

    x: Array
    targets: Array
    weights: Array | None = None  # float64 (len(x),)
    indices: Array | None = None
    class_weights: Array | None = None  # float64 (classes,); one factor of `weights`
    sample_weights: Array | None = None  # with class_weights, the other factor

    @property
    def size(self) -> int:
        return len(self.x if self.indices is None else self.indices)


def validate_weights(values: ArrayLike | None, count: int, name: str = "sample_weight") -> Array | None:
    if values is None:
        return None
    weights = to_numeric_array(values, name).astype(np.float64)
    if weights.shape != (count,):
        raise ShapeError(f"{name} must have shape ({count},), not {weights.shape}")
    low, high = compute_finite_range(weights, name)
    if low < 0 or high == 0:
        raise FastconvError(f"{name} must not be negative, and not all zero, but it lies in {low:g}..{high:g}")
    return weights


def apply_class_weights(samples: SampleSet, objective: Objective, class_weight: ClassWeight) -> SampleSet:
    """`class_weight` maps labels to weights, lists them by output, or is "balanced"."""
    if class_weight is None:
        return samples
    if samples.targets.ndim != 1:
        raise FastconvError(
            f"class_weight needs one label for each sample, not targets of shape {samples.targets.shape}; "
            "use sample_weight"
        )
    classes = objective.classes or list(range(objective.output_count))
    if isinstance(class_weight, str):
        if class_weight != "balanced":
            raise FastconvError(f'class_weight must be a dict, a list or "balanced", not {class_weight!r}')
        targets = samples.targets if samples.indices is None else samples.targets[samples.indices]
        counts = np.bincount(targets, minlength=len(classes))
        class_weight = (counts > 0) / np.maximum(counts, 1)
    elif isinstance(class_weight, Mapping):
        if unknown := [label for label in class_weight if label not in classes]:
            raise FastconvError(f"class_weight names {unknown[0]!r}, which is not one of the classes {classes!r:.200}")
        class_weight = [class_weight.get(label, 1.0) for label in classes]
    class_weights = validate_weights(class_weight, len(classes), "class_weight")
    assert class_weights is not None
    weights = class_weights[samples.targets]
    if samples.weights is not None:
        weights = weights * samples.weights
    return samples._replace(weights=weights, class_weights=class_weights, sample_weights=samples.weights)
