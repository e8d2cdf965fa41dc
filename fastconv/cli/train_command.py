"""The stages of the train command, in order. Under MPI every rank runs them, and rank 0 prints and writes."""

from contextlib import closing

from fastconv.cli.evaluation import Evaluation, evaluate_model
from fastconv.cli.fitting import fit_model
from fastconv.cli.mpi import Communicator
from fastconv.cli.options import TrainOptions
from fastconv.cli.polarity import match_polarity
from fastconv.cli.results import write_results
from fastconv.cli.run_context import RunContext
from fastconv.cli.run_inputs import RunInputs, create_inputs, restore_inputs
from fastconv.cli.signals import SignalHandler
from fastconv.cli.splits import prepare_splits


def run_training(options: TrainOptions, comm: Communicator | None, signal_handler: SignalHandler) -> bool:
    """Return False if the run was interrupted."""
    with closing(RunContext(options, comm, signal_handler)) as context:
        context.open_directory()
        with context.group.share_errors(), context.console:
            inputs = restore_inputs(context) if options.is_resuming else create_inputs(context)
        splits = prepare_splits(context, inputs)
        fit_result = fit_model(context, inputs, splits)
        if fit_result.history.interrupted:
            return False
        evaluation = _evaluate_test_split(context, inputs)
        write_results(context, inputs, fit_result, evaluation, splits.duplicate_count)
        return True


def _evaluate_test_split(context: RunContext, inputs: RunInputs) -> Evaluation:
    inputs.dataset.test, notes = match_polarity(inputs.test_split, inputs.model.preprocessing)
    for note in notes:
        context.console.print_message(note)
    threads = context.group.resolve_thread_count(context.options.threads)
    return evaluate_model(inputs.model, inputs.test_split, threads, context.group)
