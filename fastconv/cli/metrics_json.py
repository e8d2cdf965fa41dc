"""Metrics as JSON, for summary.json and `evaluate --json`."""

import json
import math
from collections.abc import Mapping


def format_metrics_json(metrics: Mapping[str, object]) -> str:
    """JSON has no NaN or infinity, so a non-finite metric is null."""
    return json.dumps({name: None if _is_non_finite(value) else value for name, value in metrics.items()}, indent=2)


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
