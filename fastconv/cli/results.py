"""The results of a completed run: summary.json, the profile, the test metrics and the plots."""

import numpy as np

from fastconv.cli.evaluation import Evaluation
from fastconv.cli.fitting import FitResult
from fastconv.cli.input_format import restore_images
from fastconv.cli.report import format_summary
from fastconv.cli.run_context import RunContext
from fastconv.cli.run_directory import TRACE_FILE
from fastconv.cli.run_inputs import RunInputs
from fastconv.cli.terminal import escape_unprintable
from fastconv.version import __version__


def write_results(
    context: RunContext, inputs: RunInputs, fit_result: FitResult, evaluation: Evaluation, duplicate_count: int
) -> None:
    """Does nothing on ranks other than 0."""
    directory = context.directory
    if directory is None:
        return
    console = context.console
    history = fit_result.history
    test = inputs.test_split
    if len(history.epochs) < history.recipe.epochs:
        console.print_message(f"stopped early, after {len(history.epochs)} epochs")
    if inputs.settings.restores_best_epoch:
        console.print_message(f"kept epoch {np.argmin(history['val_loss']) + 1}, which has the lowest validation loss")
    directory.write_summary(_make_summary(inputs, fit_result, evaluation, duplicate_count, context.group.size))
    if profiler := fit_result.profiler:
        profiler.save_trace(directory.path / TRACE_FILE)
        print("\n".join(map(escape_unprintable, profiler.table().splitlines())))
    print(f"test {format_summary(evaluation)}, after {history.train_seconds:.1f} s of training", flush=True)
    if duplicate_count:
        console.print_message(
            f"{duplicate_count:,} of the {len(test):,} test samples are duplicates of training samples"
        )

    from fastconv.cli.plots import write_plots  # importing matplotlib is slow, so the metrics are printed first

    sample_format = inputs.dataset.format
    samples = restore_images(test, sample_format, inputs.model)
    write_plots(directory.path, history.epochs, inputs.model.graph, sample_format.shape, samples, evaluation)
    console.print_message(f"wrote the model, its metrics and plots to {directory.path}")


def _make_summary(
    inputs: RunInputs, fit_result: FitResult, evaluation: Evaluation, duplicate_count: int, rank_count: int
) -> dict[str, object]:
    """The contents of summary.json."""
    model = inputs.model
    history = fit_result.history
    return {
        "model": inputs.model_name,
        "parameters": model.count_parameters(),
        "task": model.task,
        "classes": model.classes,
        "input_shape": model.input_shape,
        "train_samples": round(history.samples_seen / len(history.epochs)),
        "test_samples": len(inputs.test_split),
        "test_duplicates": duplicate_count,
        "test_accuracy": None,  # stays null for regression
        **{f"test_{name}": value for name, value in evaluation.metrics.items()},
        "train_seconds": history.train_seconds,
        "compile_seconds": history.compile_seconds,
        "images_per_second": history.images_per_second,
        "epochs": len(history.epochs),
        "batch_size": history.recipe.batch_size,
        "optimizer": history.recipe.optimizer.rule,
        "lr": history.recipe.optimizer.lr,
        "seed": inputs.settings.seed,
        "threads": fit_result.thread_count,
        "ranks": rank_count,
        "recipe": history.recipe.to_dict(),
        "settings": inputs.settings.to_dict(),
        "version": __version__,
    }
