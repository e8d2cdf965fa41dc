"""The train command's call to `fit`, with its progress output and periodic saving."""

import gc
import math
import time
from dataclasses import dataclass

from fastconv.cli.data_summary import describe_dataset
from fastconv.cli.model_files import save_model
from fastconv.cli.recipe_options import describe_recipe, make_recipe_overrides
from fastconv.cli.run_context import RunContext
from fastconv.cli.run_directory import MODEL_FILE
from fastconv.cli.run_inputs import RunInputs
from fastconv.cli.splits import PreparedSplits
from fastconv.formats.checkpoint_schema import PRETRAINED_NOTE
from fastconv.training import Callback, EarlyStopping, History, KeepBest, Model, Profiler, Recipe, Run
from fastconv.training.config import get_model_recipe

MODEL_SAVE_INTERVAL = 2.0  # seconds


@dataclass(frozen=True)
class FitResult:
    history: History
    profiler: Profiler | None
    thread_count: int


def fit_model(context: RunContext, inputs: RunInputs, splits: PreparedSplits) -> FitResult:
    """Collective. Train until the end or an interruption, and save the model."""
    options = context.options
    settings = inputs.settings
    model = inputs.model
    command_callback = CommandCallback(context, model)
    callbacks: list[Callback] = [command_callback]
    profiler = Profiler() if options.profile and context.is_root else None
    if profiler:
        callbacks.append(profiler)
    if settings.early_stopping:
        callbacks.append(EarlyStopping(patience=settings.early_stopping, restore_best_weights=True))
    elif settings.keep_best:
        callbacks.append(KeepBest())
    recipe = get_model_recipe(model) or Recipe()
    overrides = {"epochs": settings.epochs} if options.is_resuming else make_recipe_overrides(settings, recipe)
    _print_inputs(context, inputs, splits.validation_split)
    history = model.fit(
        inputs.dataset.train.x,
        inputs.dataset.train.y,
        **overrides,
        loss=settings.loss,
        seed=settings.seed,
        threads=options.threads,
        validation_data=(splits.validation.x, splits.validation.y) if splits.validation else None,
        validation_split=splits.validation_split,
        class_weight="balanced" if settings.balance_classes else None,
        callbacks=callbacks,
        checkpoint=context.checkpoint_path,
        resume=options.is_resuming,
        comm=context.comm,
    )
    if context.directory:
        save_model(model, context.path / MODEL_FILE)
    if not history.interrupted:
        context.signal_handler.interrupt_training = None
    return FitResult(history, profiler, command_callback.thread_count)


def _print_inputs(context: RunContext, inputs: RunInputs, validation_split: float) -> None:
    console = context.console
    data_name = context.options.setting_values["data"] or inputs.settings.data_source or "the bundled sample of MNIST"
    details = describe_dataset(inputs.dataset) + inputs.dataset.notes
    if validation_split:
        details.append(f"validating on {validation_split:.0%} of the training samples")
    console.print_message(f"data    {data_name}")
    for line in details:
        console.print_message(f"        {line}")
    description = f"{inputs.model_name}, {inputs.model.count_parameters():,} parameters"
    trainable_count = sum(
        parameter.weight_count for parameter in inputs.model.graph.get_trainable_parameters().values()
    )
    if trainable_count < inputs.model.count_parameters():
        description += f" ({trainable_count:,} not frozen)"
    if weights_source := inputs.model.notes.get(PRETRAINED_NOTE):
        description += f", pretrained from {weights_source}"
    console.print_message(f"model   {description}")


class CommandCallback(Callback):
    """Connects the training loop to the signal handler, the console and the run directory."""

    def __init__(self, context: RunContext, model: Model) -> None:
        self.thread_count = 0
        self._context = context
        self._console = context.console
        self._directory = context.directory
        self._model = model
        self._last_save_time = -math.inf

    def on_train_begin(self, run: Run) -> None:
        gc.freeze()  # start-up, for which the launcher disabled the collector, is over
        gc.enable()
        self._context.signal_handler.interrupt_training = run.interrupt
        self.thread_count = run.threads
        loss_name = getattr(self._model.loss, "name", "custom")
        self._console.print_message(f"recipe  {describe_recipe(run.recipe)}, {loss_name} loss")
        description = f"{self._context.path}, on {run.threads} thread{'s' * (run.threads > 1)}"
        if run.ranks > 1:
            description += f" in each of {run.ranks} ranks"
        if self._context.options.is_resuming:
            description += f", from step {run.step:,}"
        self._console.print_message(f"run     {description}")
        if self._directory:
            self._directory.reset_metrics(run.history.epochs)

    def on_progress(self, run: Run) -> None:
        description = f"epoch {run.epoch + 1}/{run.epochs}  loss {run.loss:.4f}"
        self._console.update_progress(description, run.step, run.total_steps or 0)

    def on_epoch_end(self, run: Run, logs: dict[str, float]) -> None:
        if self._directory:
            self._directory.append_metrics([logs])
            if time.monotonic() > self._last_save_time + MODEL_SAVE_INTERVAL:
                save_model(self._model, self._directory.path / MODEL_FILE)
                self._last_save_time = time.monotonic()
        self._console.print_message(_format_epoch(logs, run.epochs))


def _format_epoch(logs: dict[str, float], epoch_count: int) -> str:
    items = [f"epoch {logs['epoch']:>{len(str(epoch_count))}}/{epoch_count}"]
    for name, value in logs.items():
        if name.endswith("accuracy"):
            items.append(f"{name} {value:.2%}")
        elif name.endswith(("loss", "r2")):
            items.append(f"{name} {value:.4f}")
    items += [f"{logs['seconds']:.2f} s", f"{logs['images_per_second']:,.0f} samples/s"]
    return "  ".join(items)
