"""The arguments of `fit`, and their resolution against the model's recipe or a checkpoint."""

import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numpy.typing import ArrayLike

from fastconv.errors import FastconvError
from fastconv.formats.atomic import PathLike
from fastconv.formats.checkpoint_schema import PRESET_NOTE, UNFROZEN_LR_NOTE
from fastconv.formats.schema import encode_loss
from fastconv.graph import Augmentation, CustomLoss, Loss
from fastconv.graph.layer import validate_int
from fastconv.training.callbacks import Callback
from fastconv.training.data_encoder import RawBatch
from fastconv.training.function_schedule import FunctionSchedule, ScheduleLike
from fastconv.training.objective import LossLike, parse_loss
from fastconv.training.optimizers import SDLM, Optimizer
from fastconv.training.protocol import TrainableModel
from fastconv.training.recipe import Recipe
from fastconv.training.sample_set import ClassWeight
from fastconv.training.schedules import Constant, Schedule
from fastconv.training.seeds import derive_seed


class FitArguments(NamedTuple):
    """The keyword arguments of `Model.fit` as the user gave them. They are not used once training has started."""

    epochs: int | None
    batch_size: int | None
    optimizer: Optimizer | str | None
    lr: float | None
    loss: LossLike
    schedule: ScheduleLike
    augmentation: Augmentation | bool | None
    shuffle: bool
    seed: int | None
    threads: int | None
    validation_data: RawBatch
    validation_split: float
    class_weight: ClassWeight
    sample_weight: ArrayLike | None
    steps_per_epoch: int | None
    callbacks: list[Callback]
    checkpoint: PathLike | None
    resume: bool


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The resolved settings of a run. Those in its repr must be the same on every rank."""

    recipe: Recipe
    seed: int
    shuffle: bool
    validation_split: float
    prior_steps: int | None  # the model's steps before the run; None in a checkpoint of release 0.1.0
    data_fingerprint: str | None = None  # only for a run on arrays with a checkpoint
    callbacks: tuple[Callback, ...] = field(repr=False)
    checkpoint_path: PathLike | None = field(repr=False)

    @property
    def is_from_first_release(self) -> bool:
        """Such a run splits its validation samples by position, and weights each sample's smoothed loss as a whole."""
        return self.prior_steps is None

    @property
    def stream_seed(self) -> int:
        """The seed of the sample order, dropout and augmentation."""
        return derive_seed(self.seed, self.prior_steps or 0)


def validate_arguments(arguments: FitArguments) -> FitArguments:
    """`arguments` with its integers as Python ints."""
    integers = {}
    for name, minimum in ("threads", 1), ("steps_per_epoch", 1), ("seed", 0):
        if (value := getattr(arguments, name)) is not None:
            integers[name] = validate_int(name, value, minimum)
    if arguments.validation_data is not None and arguments.validation_split:
        raise FastconvError(f"give validation_data or validation_split={arguments.validation_split}, not both")
    for callback in arguments.callbacks:
        if not isinstance(callback, Callback):
            raise FastconvError(f"each callback must be an instance of fc.Callback, not {callback!r}")
    return arguments._replace(**integers)  # type: ignore[arg-type]


def get_model_recipe(model: TrainableModel) -> Recipe | None:
    """The model's recipe. A rate for a head on frozen features would ruin pretrained layers once they are unfrozen."""
    head_lr, unfrozen_lr = model.notes.get(UNFROZEN_LR_NOTE, (None, None))
    if model.recipe is None or model.recipe.optimizer.lr != head_lr:
        return model.recipe
    trainable_count = sum(layer.trainable and bool(layer.parameters) for layer in model.graph.layers.values())
    return model.recipe.override(lr=unfrozen_lr) if trainable_count > 1 else model.recipe


def resolve_config(arguments: FitArguments, model: TrainableModel) -> TrainConfig:
    """The config of a new run."""
    # The default lr was not tuned for a batch size, so it is not scaled for another.
    recipe = get_model_recipe(model) or Recipe(batch_size=arguments.batch_size or Recipe.batch_size)
    recipe = _override_recipe(recipe, arguments)
    _check_schedule(recipe, "the model's recipe")
    return TrainConfig(
        recipe=recipe,
        seed=secrets.randbits(63) if arguments.seed is None else arguments.seed,
        shuffle=bool(arguments.shuffle),
        validation_split=arguments.validation_split,
        prior_steps=model.provenance.step_count,
        callbacks=tuple(arguments.callbacks),
        checkpoint_path=arguments.checkpoint,
    )


def resolve_loss(arguments: FitArguments, model: TrainableModel, recipe: Recipe) -> Loss | CustomLoss | None:
    """The loss of a new run, or None if the targets must decide."""
    if arguments.loss is not None:
        return parse_loss(arguments.loss)
    loss = model.loss
    is_preset = PRESET_NOTE in model.notes
    if isinstance(recipe.optimizer, SDLM) and (loss is None or is_preset):
        output_layer = model.graph.output.layer
        if output_layer is not None and output_layer.outputs_distances:
            return Loss("rbf_mse")  # as in the LeNet-5 paper
    if is_preset and isinstance(loss, Loss) and isinstance(arguments.class_weight, str):
        # Weighted smoothing makes the rare class the target of every sample once the imbalance is about 20:1.
        return replace(loss, label_smoothing=0.0)
    return loss


def resolve_resumed_config(
    arguments: FitArguments, stored: TrainConfig, stored_loss: Loss | CustomLoss | None
) -> TrainConfig:
    """The config of a resumed run. Raises if an argument other than `epochs` differs from the stored setting."""
    recipe = replace(_override_recipe(stored.recipe, arguments), epochs=stored.recipe.epochs)
    expected = {
        **stored.recipe.to_dict(),
        "loss": encode_loss(stored_loss),
        "seed": stored.seed,
        "validation_split": stored.validation_split,
        "shuffle": stored.shuffle,
    }
    optional = {
        "loss": encode_loss(parse_loss(arguments.loss)),
        "seed": arguments.seed,
        "validation_split": arguments.validation_split,
    }
    actual = recipe.to_dict() | {name: value for name, value in optional.items() if value}  # defaults are falsy
    if not arguments.shuffle:
        actual["shuffle"] = False
    if isinstance(recipe.schedule, FunctionSchedule) and isinstance(stored.recipe.schedule, FunctionSchedule):
        recipe.schedule.check_same_values(stored.recipe.schedule)
        del actual["schedule"]  # the number of its values follows `epochs`
    for name, value in actual.items():
        if value != expected[name]:
            raise FastconvError(f"cannot resume with {name} {value!s:.300}: the run began with {expected[name]!s:.300}")
    recipe = replace(recipe, epochs=arguments.epochs or recipe.epochs)
    _check_schedule(recipe, f"the run in {stored.checkpoint_path}")
    return replace(stored, recipe=recipe)


def resolve_stream_config(
    arguments: FitArguments, config: TrainConfig, steps_per_epoch: int | None, is_single_pass: bool
) -> TrainConfig:
    """`config` for a run on an iterable of batches, whose length may be unknown."""
    recipe = config.recipe
    if isinstance(recipe.optimizer, SDLM):
        raise FastconvError(
            "SDLM draws samples from the whole set for its curvature, so it needs x and y as arrays; "
            f"got optimizer={recipe.optimizer} with an iterable of batches"
        )
    if steps_per_epoch is None:
        if not isinstance(recipe.schedule, FunctionSchedule):
            if arguments.schedule is not None and recipe.schedule != Constant():
                raise FastconvError(f"schedule={recipe.schedule} needs the length of an epoch: give steps_per_epoch")
            recipe = replace(recipe, schedule=Constant())
        if is_single_pass and (arguments.epochs or 1) > 1:
            raise FastconvError(
                f"an iterator gives its batches once, but epochs={arguments.epochs}: "
                "pass a list or a loader, or steps_per_epoch"
            )
    if is_single_pass and arguments.epochs is None and not arguments.resume:
        recipe = replace(recipe, epochs=1)
    return replace(config, recipe=recipe)


def _override_recipe(recipe: Recipe, arguments: FitArguments) -> Recipe:
    return recipe.override(
        epochs=arguments.epochs,
        batch_size=arguments.batch_size,
        optimizer=arguments.optimizer,
        lr=arguments.lr,
        schedule=arguments.schedule,
        augmentation=arguments.augmentation,
    )


def _check_schedule(recipe: Recipe, source: str) -> None:
    if type(recipe.schedule) is Schedule:
        raise FastconvError(f"{source} has a custom schedule, which a file cannot hold; give it again as schedule=")
    schedule = recipe.schedule
    if isinstance(schedule, FunctionSchedule) and not schedule.has_values(recipe.epochs, recipe.optimizer.lr):
        raise FastconvError(
            f"{source} has the results of a schedule function for {len(schedule.values)} epochs at "
            f"lr={schedule.initial_lr or recipe.optimizer.lr}, and a file cannot hold the function; "
            f"for epochs={recipe.epochs} at lr={recipe.optimizer.lr}, give it again as schedule="
        )
