"""The plots in a run directory. Fixed layouts and few artists keep drawing shorter than training."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastconv.cli.evaluation import Evaluation
from fastconv.cli.report import format_main_metrics
from fastconv.cli.terminal import escape_unprintable
from fastconv.data import Split
from fastconv.formats.atomic import write_atomically
from fastconv.graph import Graph, Shape
from fastconv.runtime.integers import ceil_div
from fastconv.training.arrays import Array

type EpochLogs = Sequence[Mapping[str, float]]
type RcParams = Any  # matplotlib's settings by name

MAX_CLASSES = 50
MAX_ANNOTATED_CELLS = 400
MAX_FILTERS = 64
MAX_MISCLASSIFIED_SAMPLES = 24
CHARACTER_WIDTH = 0.085  # inches
CJK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS", "Droid Sans Fallback")


def write_plots(
    directory: Path, epoch_logs: EpochLogs, graph: Graph, sample_shape: Shape, test: Split, evaluation: Evaluation
) -> None:
    installed_fonts = {font.name for font in fontManager.ttflist}
    style: RcParams = {
        "text.parse_math": False,  # a class name may contain $
        "text.usetex": False,
        "font.family": ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed_fonts)],
        "font.size": 9,
        "savefig.bbox": None,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        for file_name, figure in _generate_figures(epoch_logs, graph, sample_shape, test, evaluation):
            content = io.BytesIO()
            figure.savefig(content, format="png", dpi=100, pil_kwargs={"compress_level": 2})
            write_atomically(directory / file_name, content.getvalue())


def _generate_figures(
    epoch_logs: EpochLogs, graph: Graph, sample_shape: Shape, test: Split, evaluation: Evaluation
) -> Iterator[tuple[str, Figure]]:
    yield "curves.png", _plot_learning_curves(epoch_logs)
    for key, parameter in graph.parameters.items():
        if key.endswith(".weight") and len(parameter.shape) > 1:
            yield "filters.png", _plot_filters(parameter.value, sample_shape)
            break
    if evaluation.is_single_label:
        yield "confusion.png", _plot_confusion_matrix(evaluation)
        yield "mistakes.png", _plot_misclassified_samples(test, evaluation)
    elif evaluation.task == "regression":
        yield "predictions.png", _plot_predictions(evaluation)


def _truncate_label(label: object, max_length: int = 18) -> str:
    text = escape_unprintable(label)
    return text if len(text) <= max_length else text[: max_length // 2] + "…" + text[1 - max_length // 2 :]


def _plot_learning_curves(epoch_logs: EpochLogs) -> Figure:
    logged_keys = epoch_logs[0].keys()
    metric_names = [name for name in ("loss", "accuracy") if name in logged_keys or f"val_{name}" in logged_keys]
    column_count = len(metric_names)
    epochs = range(1, len(epoch_logs) + 1)
    marker = "." if len(epochs) < 40 else ""
    figure = Figure((4.5 * column_count, 3.5))
    for column, name in enumerate(metric_names):
        axes = figure.add_axes(((column + 0.16) / column_count, 0.14, 0.79 / column_count, 0.77))
        for key, label in (name, "training"), (f"val_{name}", "validation"):
            if key in logged_keys:
                axes.plot(epochs, [logs[key] for logs in epoch_logs], marker=marker, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(name.capitalize(), y=1)
        axes.set_xlabel("epoch")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right" if name == "loss" else "lower right")
    return figure


def _select_most_confused_classes(evaluation: Evaluation) -> Array:
    """The sorted indices of at most MAX_CLASSES classes."""
    is_error = evaluation.targets != evaluation.predictions
    confused_classes = np.concatenate([evaluation.targets[is_error], evaluation.predictions[is_error]])
    error_counts = np.bincount(confused_classes, minlength=len(evaluation.classes))
    return np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])


def _plot_confusion_matrix(evaluation: Evaluation) -> Figure:
    class_indices = _select_most_confused_classes(evaluation)
    class_count = len(class_indices)
    names = [_truncate_label(evaluation.classes[index]) for index in class_indices]
    counts = evaluation.compute_confusion_matrix(class_indices)
    supports = np.bincount(evaluation.targets, minlength=len(evaluation.classes))[class_indices]
    fractions = counts / np.maximum(supports, 1)[:, None]

    label_width = CHARACTER_WIDTH * max(map(len, names))  # all lengths are in inches
    matrix_side = max(3.4, min(0.45 * class_count, 9))
    margin = 0.55 + label_width
    figure_side = matrix_side + margin + 0.45
    figure = Figure((figure_side, figure_side))
    origin = margin / figure_side
    extent = matrix_side / figure_side
    axes = figure.add_axes((origin, origin, extent, extent))
    axes.imshow(fractions, "Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set_xticks(range(class_count), names, rotation=0 if label_width < matrix_side / class_count else 90)
    axes.set_yticks(range(class_count), names)
    axes.set(xlabel="predicted", ylabel="true")
    title = f"Test {format_main_metrics(evaluation)}"
    if class_count < len(evaluation.classes):
        title += f"; the {class_count} most confused classes"
    axes.set_title(title, y=1)

    digit_count = len(str(counts.max()))
    font_size = min(11, 72 * matrix_side / class_count / (0.7 * max(2.5, digit_count)))
    cells = sorted(np.argwhere(counts).tolist(), key=lambda cell: -counts[cell[0], cell[1]])
    for row, column in cells[:MAX_ANNOTATED_CELLS]:
        colour = "white" if fractions[row, column] > 0.5 else "black" if row == column else "firebrick"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=font_size, color=colour)
    return figure


def _plot_filters(weight: Array, sample_shape: Shape) -> Figure:
    """The first layer's weights, each filter on its own scale. A Dense layer's rows are reshaped to `sample_shape`."""
    title = "First-layer filters"
    if len(weight) > MAX_FILTERS:
        title += f" ({MAX_FILTERS} of {len(weight)})"
    if weight.ndim == 6:  # locally connected: the filters at the centre position
        weight = weight[:, weight.shape[1] // 2, weight.shape[2] // 2]
    elif weight.ndim == 2 and weight.shape[1] == math.prod(sample_shape):
        weight = weight.reshape(-1, *sample_shape)
    weight = weight[:MAX_FILTERS]
    max_magnitudes = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True)
    return _plot_grid(0.5 + weight / (2 * max_magnitudes + 1e-30), title)


def _plot_misclassified_samples(test: Split, evaluation: Evaluation) -> Figure:
    error_indices = np.flatnonzero(evaluation.targets != evaluation.predictions)
    if not len(error_indices):
        figure = Figure((4, 1))
        figure.text(0.5, 0.5, f"No mistakes among {len(test):,} test samples", ha="center", va="center", size=11)
        return figure
    order = np.argsort(-evaluation.confidences[error_indices], kind="stable")
    indices = error_indices[order[:MAX_MISCLASSIFIED_SAMPLES]]
    samples = np.array(test.x[indices], np.float32)
    axis = 0 if samples.ndim == 2 else None  # each feature has its own scale
    reference = np.concatenate([samples, test.x[:200]])
    scaled_samples = (samples - reference.min(axis)) / np.maximum(np.ptp(reference, axis), 1e-30)
    captions = [_format_caption(test, evaluation, index) for index in indices]
    title = f"The {len(indices)} surest of {len(error_indices):,} mistakes: true → predicted"
    return _plot_grid(scaled_samples, title, captions)


def _format_caption(test: Split, evaluation: Evaluation, index: int) -> str:
    target = _truncate_label(evaluation.classes[evaluation.targets[index]])
    prediction = _truncate_label(evaluation.classes[evaluation.predictions[index]], 12)
    source = _truncate_label(Path(test.names[index]).name) if test.names else f"sample {index + 1}"
    return f"{target}\n→ {prediction} ({evaluation.confidences[index]:.0%})\n{source}"


def _plot_predictions(evaluation: Evaluation) -> Figure:
    figure = Figure((5, 5))
    axes = figure.add_axes((0.18, 0.12, 0.78, 0.8))
    axes.plot(evaluation.targets[:5000, :10], evaluation.predictions[:5000, :10], ".", alpha=0.5)
    mean = float(evaluation.targets.mean())
    axes.axline((mean, mean), slope=1, color="grey", linewidth=1)
    axes.set(xlabel="true", ylabel="predicted")
    axes.set_title(format_main_metrics(evaluation), y=1, size=9)
    return figure


def _plot_grid(items: Array, title: str, captions: list[str] | None = None) -> Figure:
    """Images (N, C, H, W), series (N, C, T) or features (N, F), all in 0..1, in a grid on one pair of axes."""
    column_count = max(4, min(len(items), 6 if captions else 8))
    row_count = ceil_div(len(items), column_count)
    row_pitch = 1.35 if captions else 1.0  # in cell widths
    cell_inches = 1.3 if captions else 0.9
    figure_height = row_count * row_pitch * cell_inches + 0.4
    figure = Figure((column_count * cell_inches, figure_height))
    axes = figure.add_axes((0, 0, 1, 1 - 0.4 / figure_height))
    figure.text(0.5, 1 - 0.22 / figure_height, title, ha="center", va="center", size=11)
    for index, item in enumerate(items):
        row, column = divmod(index, column_count)
        left = column + 0.06
        top = row * row_pitch + 0.04
        if item.ndim == 3:
            width, height = 0.88 * np.array(item.shape[:0:-1]) / max(item.shape[1:])
            image_left = left + 0.44 - width / 2
            image = np.moveaxis(item if len(item) == 3 else item[[0, 0, 0]], 0, -1).clip(0, 1)
            extent = (image_left, image_left + width, top + height, top)
            axes.imshow(image, extent=extent, aspect="auto", interpolation="nearest")
        else:
            lines = np.atleast_2d(item)[:6].T
            axes.set_prop_cycle(None)
            axes.plot(np.linspace(left + 0.08, left + 0.8, len(lines)), top + 0.8 - 0.72 * lines, linewidth=1)
        if captions:
            axes.text(left + 0.44, top + 0.91, captions[index], ha="center", va="top", size=8)
    axes.set(xlim=(0, column_count), ylim=(row_count * row_pitch, 0))
    axes.set_axis_off()
    return figure
