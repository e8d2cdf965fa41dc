"""Conversion between the training options and a Recipe."""

import dataclasses
from typing import Any

from fastconv.cli.settings import Settings
from fastconv.errors import FastconvError
from fastconv.graph import Augmentation
from fastconv.models import DISTORTIONS
from fastconv.training import SGD, Recipe, RMSprop

type Keywords = dict[str, Any]  # keyword arguments


def make_recipe_overrides(settings: Settings, recipe: Recipe) -> Keywords:
    """The arguments of `fit` that apply `settings` to the model's `recipe`."""
    optimizer = recipe.override(batch_size=settings.batch_size, optimizer=settings.optimizer, lr=settings.lr).optimizer
    if settings.momentum is not None and not isinstance(optimizer, SGD | RMSprop):
        raise FastconvError(
            f"--momentum {settings.momentum} needs --optimizer sgd or rmsprop, "
            f"but this run's optimizer is {optimizer.rule}"
        )
    hyperparameters: Keywords = {
        "momentum": settings.momentum,
        "weight_decay": settings.weight_decay,
        "clip_norm": settings.clip_norm,
    }
    changes = {name: value for name, value in hyperparameters.items() if value is not None}
    if settings.momentum == 0 and isinstance(optimizer, SGD):
        changes["nesterov"] = False
    return {
        "epochs": settings.epochs,
        "batch_size": settings.batch_size,
        "optimizer": dataclasses.replace(optimizer, **changes),
        "schedule": settings.schedule,
        "augmentation": None if settings.augmentation is None else parse_augmentation(settings.augmentation),
    }


def validate_recipe_options(settings: Settings) -> None:
    """Raise the errors that do not depend on the model's recipe. SGD accepts every optimizer option."""
    make_recipe_overrides(settings, Recipe().override(optimizer="sgd"))


def parse_augmentation(text: str) -> Augmentation:
    """Parse the value of --augment, such as "shift=2,flip"."""
    presets: dict[str, Keywords] = {
        "none": {},
        "paper": dataclasses.asdict(DISTORTIONS),
        "elastic": {"elastic": 1.5},
        "flip": {"flip": True},
    }
    amount_names = [field.name for field in dataclasses.fields(Augmentation) if field.name != "flip"]
    arguments: Keywords = {}
    for item in text.lower().replace(" ", "").split(","):
        name, _, amount = item.partition("=")
        if item in presets:
            arguments |= {key: value for key, value in presets[item].items() if value}
        elif name in amount_names and amount.replace(".", "", 1).isdecimal():
            arguments[name] = float(amount)
        else:
            raise FastconvError(
                f"--augment takes {', '.join(presets)}, and NAME=AMOUNT for {', '.join(amount_names)}; not {item!r}"
            )
    return Augmentation(**arguments)


def describe_recipe(recipe: Recipe) -> str:
    optimizer = recipe.optimizer
    nonzero_names = [name for name in ("momentum", "weight_decay", "clip_norm") if getattr(optimizer, name, None)]
    items = [
        f"{recipe.epochs} epoch{'s' * (recipe.epochs != 1)}",
        f"batch {recipe.batch_size}",
        f"{optimizer.rule} at lr {optimizer.lr:.3g}",
        *(f"{name} {getattr(optimizer, name):g}" for name in nonzero_names),
        f"{recipe.schedule.name} schedule",
    ]
    if recipe.augmentation:
        items.append(f"augment {_format_augmentation(recipe.augmentation)}")
    return ", ".join(items)


def _format_augmentation(augmentation: Augmentation) -> str:
    """The inverse of `parse_augmentation`."""
    defaults = dataclasses.asdict(Augmentation())
    amounts = {name: value for name, value in dataclasses.asdict(augmentation).items() if value != defaults[name]}
    return ",".join(name if value is True else f"{name}={value:g}" for name, value in amounts.items())
