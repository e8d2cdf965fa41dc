"""The settings, the data and the model of a new or a resumed run."""

from dataclasses import dataclass
from functools import partial

from fastconv.cli.data_loading import load_dataset
from fastconv.cli.input_format import get_sample_format, restore_dataset_layout
from fastconv.cli.model_files import load_model
from fastconv.cli.model_setup import set_up_model
from fastconv.cli.notes import CONTENT_SPLIT_NOTE, SETTINGS_NOTE
from fastconv.cli.recipe_options import validate_recipe_options
from fastconv.cli.run_context import RunContext
from fastconv.cli.settings import Settings, resolve_resumed_settings, resolve_settings
from fastconv.cli.user_code import parse_builder_file
from fastconv.data import Dataset, Split
from fastconv.data.splitting.held_out import apply_split, hold_out_test, split_test_by_position
from fastconv.errors import FastconvError
from fastconv.formats.archive import translate_read_errors
from fastconv.training import Model


@dataclass(frozen=True)
class RunInputs:
    settings: Settings
    dataset: Dataset
    model: Model

    @property
    def test_split(self) -> Split:
        assert self.dataset.test is not None  # the command always holds one out
        return self.dataset.test

    @property
    def model_name(self) -> str:
        return self.settings.model_source or self.model.notes["preset"]


def create_inputs(context: RunContext) -> RunInputs:
    settings = resolve_settings(context.options.setting_values)
    validate_recipe_options(settings)  # before the data is read
    model, dataset = set_up_model(settings, context.custom_file, context.console)
    model.notes[CONTENT_SPLIT_NOTE] = True
    context.custom_file = context.custom_file or parse_builder_file(settings.model_source)
    context.model = model
    return RunInputs(settings, dataset, model)


def restore_inputs(context: RunContext) -> RunInputs:
    setting_values = context.options.setting_values
    context.custom_file = context.custom_file or parse_builder_file(setting_values["model"])
    model = load_model(context.checkpoint_path, context.custom_file)
    context.model = model
    if SETTINGS_NOTE not in model.notes:
        raise FastconvError(f"{context.path} was not written by this command; resume it with fit(..., resume=True)")
    with translate_read_errors(context.checkpoint_path):
        stored_settings = Settings.from_dict(model.notes[SETTINGS_NOTE])
    settings = resolve_resumed_settings(stored_settings, setting_values)
    hold_out = partial(_repeat_test_split, model=model, seed=settings.seed)
    dataset = load_dataset(settings, context.console.update_progress, get_sample_format(model), hold_out)
    restore_dataset_layout(dataset, model)
    return RunInputs(settings, dataset, model)


def _repeat_test_split(dataset: Dataset, model: Model, seed: int) -> Dataset:
    """Split undivided data by the rule with which the run began."""
    restore_dataset_layout(dataset, model)
    if CONTENT_SPLIT_NOTE in model.notes:
        return hold_out_test(dataset, seed, model.sample_record)
    return apply_split(dataset, split_test_by_position(dataset, seed))
