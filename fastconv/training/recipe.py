"""Recipes: the default hyperparameters of `fit`."""

import math
from dataclasses import dataclass, replace

from fastconv.errors import FastconvError
from fastconv.formats import checkpoint_schema as schema
from fastconv.formats.archive import JsonObject
from fastconv.formats.records import decode_record, encode_record
from fastconv.graph import Augmentation
from fastconv.graph.layer import validate_int
from fastconv.training.function_schedule import FunctionSchedule, ScheduleLike
from fastconv.training.optimizers import OPTIMIZERS, SDLM, SGD, Adam, Optimizer, RMSprop
from fastconv.training.schedules import SCHEDULES, Constant, Piecewise, Schedule


@dataclass(frozen=True)
class Recipe:
    """The values that `fit` uses for the arguments that are not given. `schedule` may be given as a function."""

    epochs: int = 10
    batch_size: int = 32
    optimizer: Optimizer = Adam()
    schedule: Schedule = Constant()
    augmentation: Augmentation | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", validate_int("epochs", self.epochs, 0))
        object.__setattr__(self, "batch_size", validate_int("batch_size", self.batch_size))
        if self.augmentation in (False, Augmentation()):
            object.__setattr__(self, "augmentation", None)
        if not isinstance(self.optimizer, tuple(OPTIMIZERS.values())):
            raise FastconvError(
                f"optimizer must be fc.SGD(...) or the like, or its name, not {_describe_invalid(self.optimizer)}"
            )
        schedule: object = self.schedule
        if callable(schedule) and not isinstance(schedule, Schedule | type):
            schedule = FunctionSchedule(function=schedule)
        if isinstance(schedule, FunctionSchedule):
            object.__setattr__(self, "schedule", schedule.compute_values(self.epochs, self.optimizer.lr))
        if not isinstance(self.schedule, Schedule):
            raise FastconvError(
                "schedule must be fc.OneCycle(...) or the like, its name, or a function of the epoch, "
                f"not {_describe_invalid(self.schedule)}"
            )
        if not isinstance(self.augmentation, Augmentation | None):
            raise FastconvError(f"augmentation must be fc.Augmentation(...) or False, not {self.augmentation!r}")

    def override(
        self,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | str | None = None,
        lr: float | None = None,
        schedule: ScheduleLike = None,
        augmentation: Augmentation | bool | None = None,
    ) -> Recipe:
        """A copy with the arguments that are not None. A change to SDLM starts from the paper's recipe instead.

        A smaller batch size lowers the recipe's learning rate, unless `lr` or another optimizer is given.
        """
        if isinstance(optimizer, str):
            optimizer_type = _look_up_type("optimizer", optimizer, OPTIMIZERS)
            is_same_type = type(self.optimizer) is optimizer_type
            optimizer = None if is_same_type else _NAMED_DEFAULTS.get(optimizer_type) or optimizer_type()
        if isinstance(schedule, str):
            schedule = _look_up_type("schedule", schedule, SCHEDULES)()
        base = SDLM_RECIPE if isinstance(optimizer, SDLM) and not isinstance(self.optimizer, SDLM) else self
        changes: JsonObject = dict(
            epochs=epochs, batch_size=batch_size, optimizer=optimizer, schedule=schedule, augmentation=augmentation
        )
        recipe = replace(base, **{name: value for name, value in changes.items() if value is not None})
        if lr is None and optimizer is None:
            lr = self._scale_lr(recipe.batch_size)
        return recipe if lr is None else replace(recipe, optimizer=replace(recipe.optimizer, lr=lr))

    def _scale_lr(self, batch_size: int) -> float:
        """An lr that is tuned for the recipe's batch size diverges with a much smaller one. SDLM's is per sample."""
        if batch_size >= self.batch_size or isinstance(self.optimizer, SDLM):
            return self.optimizer.lr
        ratio = batch_size / self.batch_size
        return self.optimizer.lr * (ratio if isinstance(self.optimizer, SGD) else math.sqrt(ratio))

    def to_dict(self) -> JsonObject:
        is_builtin = type(self.schedule) in _STORED_SCHEDULES.values()
        schedule_name = self.schedule.name if is_builtin else schema.CUSTOM_SCHEDULE
        return encode_record(
            self,
            schema.RECIPE_KEYS,
            optimizer=_encode_typed_record(self.optimizer, self.optimizer.rule, schema.OPTIMIZER_KEYS),
            schedule=_encode_typed_record(self.schedule, schedule_name, schema.SCHEDULE_KEYS),
            augmentation=self.augmentation and encode_record(self.augmentation, schema.AUGMENTATION_KEYS),
        )

    @classmethod
    def from_dict(cls, record: JsonObject) -> Recipe:
        schedule_types = {**_STORED_SCHEDULES, schema.CUSTOM_SCHEDULE: Schedule}  # fit asks for a custom one again
        augmentation = record["augmentation"]
        return cls(
            record["epochs"],
            record["batch_size"],
            _decode_typed_record(record["optimizer"], OPTIMIZERS, schema.OPTIMIZER_KEYS),
            _decode_typed_record(record["schedule"], schedule_types, schema.SCHEDULE_KEYS),
            augmentation and Augmentation(**decode_record(augmentation, schema.AUGMENTATION_KEYS)),
        )


SDLM_RECIPE = Recipe(epochs=20, batch_size=1, optimizer=SDLM(), schedule=Piecewise())

# For an optimizer that is given by name. PyTorch's defaults for SGD converge too slowly, and without a warm-up its
# rate for RMSprop saturates a small net in the first steps; this one is Keras'.
_NAMED_DEFAULTS: dict[type, Optimizer] = {SGD: SGD(lr=0.01, momentum=0.9), RMSprop: RMSprop(lr=1e-3)}

_STORED_SCHEDULES = {**SCHEDULES, schema.FUNCTION_SCHEDULE: FunctionSchedule}

# By the name of another library's class.
_EQUIVALENTS = {
    **{cls.__name__: f"fc.{cls.__name__}(lr=...)" for cls in OPTIMIZERS.values()},
    "StepLR": "fc.StepDecay(step_size, gamma)",
    "MultiStepLR": "fc.Piecewise(milestones, factors)",
    "ExponentialLR": "fc.StepDecay(1, gamma)",
    "CosineAnnealingLR": "fc.Cosine()",
    "OneCycleLR": "fc.OneCycle()",
    "LambdaLR": "its function, as in schedule=lambda epoch: 0.9**epoch",
    "ReduceLROnPlateau": "callbacks=[fc.ReduceLROnPlateau()]",
}


def _describe_invalid(value: object) -> str:
    """An invalid optimizer or schedule for an error message, with its equivalent if there is one."""
    value_type = value if isinstance(value, type) else type(value)
    if equivalent := _EQUIVALENTS.get(value_type.__name__):
        kind = "the class" if value is value_type else "an instance of"
        return f"{kind} {value_type.__module__}.{value_type.__name__}; use {equivalent}"
    return f"{value!r:.100}"


def _look_up_type[T](parameter: str, name: str, types: dict[str, type[T]]) -> type[T]:
    if (key := name.lower().replace("-", "_")) not in types:
        raise FastconvError(f"the {parameter} must be one of {', '.join(types)}, not {name!r}")
    return types[key]


def _encode_typed_record(source: object, type_name: str, tables: dict[str, schema.KeyTable]) -> JsonObject:
    return {**encode_record(source, tables[type_name]), schema.TYPE_NAME: type_name}


def _decode_typed_record[T](record: JsonObject, types: dict[str, type[T]], tables: dict[str, schema.KeyTable]) -> T:
    settings = dict(record)
    type_name = settings.pop(schema.TYPE_NAME)
    return types[type_name](**decode_record(settings, tables[type_name]))
