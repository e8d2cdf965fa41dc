"""The set-up of `Model.fit`: resolve the config, prepare the data and the state, and start the loop."""

from dataclasses import replace
from time import perf_counter

from numpy.typing import ArrayLike

from fastconv.errors import FastconvError
from fastconv.formats.archive import translate_read_errors
from fastconv.formats.checkpoint_schema import PRESET_NOTE, PROVENANCE_NOTE
from fastconv.formats.weights import copy_weights
from fastconv.training.checkpoint import check_overwritable, read_checkpoint
from fastconv.training.config import (
    FitArguments,
    TrainConfig,
    resolve_config,
    resolve_loss,
    resolve_resumed_config,
    validate_arguments,
)
from fastconv.training.data_encoder import DataEncoder
from fastconv.training.distributed import ProcessGroup
from fastconv.training.divergence import DivergenceError
from fastconv.training.fit_data import FitData, FitInput, is_batch_stream, prepare_arrays, prepare_stream
from fastconv.training.history import History
from fastconv.training.initializers import initialize_for_sdlm, is_untrained
from fastconv.training.loop import TrainingLoop
from fastconv.training.objective import Objective, parse_loss
from fastconv.training.optimizers import SDLM
from fastconv.training.protocol import TrainableModel
from fastconv.training.provenance import Provenance
from fastconv.training.state import Progress, Snapshot, TrainState
from fastconv.training.step_runner import StepRunner


def fit_model(
    model: TrainableModel,
    x: FitInput,
    y: ArrayLike | None,
    arguments: FitArguments,
    group: ProcessGroup,
    cached_runner: StepRunner | None,
) -> TrainState:
    """Train `model`, which does not change until the arguments and the data have been validated.

    `cached_runner` is that of the previous fit, and is reused if its plan suits this one.
    """
    with group.share_errors():
        arguments = validate_arguments(arguments)
        if not model.graph.get_trainable_parameters():
            raise FastconvError(f"the model has nothing to train: {model!r} has no weights, or all are frozen")
        config, encoder, snapshot = (_resume_run if arguments.resume else _start_run)(model, arguments, group)
    if group.size > 1:
        config = replace(config, seed=group.all_gather(config.seed)[0])

    if is_batch_stream(x, y):
        config, data = prepare_stream(x, arguments, config, encoder, model)
    else:
        config, data = prepare_arrays(x, y, arguments, config, encoder, group)
    with group.share_errors():
        if config.checkpoint_path is not None and not arguments.resume and group.rank == 0:
            check_overwritable(config.checkpoint_path, model.graph, encoder.objective.classes)
    if group.size > 1:
        _check_same_config(config, group)

    compile_start = perf_counter()
    runner = _make_step_runner(config, encoder, data, arguments.threads, group)
    batch_size = max(data.batches.batch_size, snapshot.planned_batch_size if snapshot else 0)
    if cached_runner and (cached_runner.plan_key, cached_runner.batch_size) == (runner.plan_key, batch_size):
        runner = cached_runner
        runner.restart(group)
    runner.synchronize_timing()
    runner.prepare(data.batches.first_samples, batch_size)
    compile_seconds = perf_counter() - compile_start

    state = TrainState(model.graph, runner, Progress(), History(config.recipe))
    _initialize_state(state, snapshot, encoder, is_preset=PRESET_NOTE in model.notes)
    state.history.compile_seconds += compile_seconds

    initial_preprocessing = model.preprocessing
    initial_provenance = model.provenance
    encoder.update_model(model)
    model.history = state.history
    try:
        TrainingLoop(model, config, state, data.batches, data.validation).train()
    except DivergenceError as error:
        if error.restored_step == 0 and not arguments.resume:  # x has not affected the weights, so it may be rescaled
            model.preprocessing = initial_preprocessing
            model.provenance = initial_provenance
        raise
    return state


def _start_run(
    model: TrainableModel, arguments: FitArguments, group: ProcessGroup
) -> tuple[TrainConfig, DataEncoder, Snapshot | None]:
    config = resolve_config(arguments, model)
    objective = Objective(model.graph, resolve_loss(arguments, model, config.recipe), model.task, model.classes)
    return config, DataEncoder(model, objective, model.preprocessing, group), None


def _resume_run(
    model: TrainableModel, arguments: FitArguments, group: ProcessGroup
) -> tuple[TrainConfig, DataEncoder, Snapshot | None]:
    path = arguments.checkpoint
    if path is None:
        raise FastconvError("resume=True needs checkpoint=PATH, but checkpoint is None")
    loss = parse_loss(arguments.loss) or model.loss
    spec, stored_config, snapshot = read_checkpoint(path, model.graph, loss, arguments.callbacks)
    config = resolve_resumed_config(arguments, stored_config, spec.loss)
    encoder = DataEncoder(model, Objective(model.graph, spec.loss, spec.task, spec.classes), spec.preprocessing, group)
    if PROVENANCE_NOTE in spec.notes:
        with translate_read_errors(path):
            encoder.provenance = Provenance.from_dict(spec.notes[PROVENANCE_NOTE])
    return config, encoder, snapshot


def _check_same_config(config: TrainConfig, group: ProcessGroup) -> None:
    descriptions = group.all_gather(repr(config))
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            message = (
                "the ranks have different settings; give each the same arguments. "
                f"Rank 0 has {descriptions[0]}, and rank {rank} has {description}"
            )
            group.raise_on_all(FastconvError(message))


def _make_step_runner(
    config: TrainConfig, encoder: DataEncoder, data: FitData, threads: int | None, group: ProcessGroup
) -> StepRunner:
    threads = group.resolve_thread_count(threads)
    class_weights = None if config.is_from_first_release else data.batches.first_samples.class_weights
    return StepRunner(encoder.objective, encoder.preprocessing, config.recipe, threads, group, class_weights)


def _initialize_state(state: TrainState, snapshot: Snapshot | None, encoder: DataEncoder, is_preset: bool) -> None:
    """Set the weights that the run starts from. Every rank takes those of rank 0."""
    graph = state.graph
    group = state.runner.group
    if snapshot is not None:
        state.resume_from(snapshot)
    else:
        encoder.record_initial_weights()
        if isinstance(state.history.recipe.optimizer, SDLM) and is_preset and is_untrained(graph):
            initialize_for_sdlm(graph)
    if group.size > 1:
        for key, value in copy_weights(graph).items():
            group.broadcast(value)
            graph.parameters[key].value = value
    state.reset_restore_point(encoder.objective.task, include_optimizer=False)
