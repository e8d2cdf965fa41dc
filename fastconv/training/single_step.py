"""`Model.train_on_batch`: one step on a TrainState that lasts from call to call."""

from fastconv.errors import FastconvError
from fastconv.graph import Augmentation, Graph
from fastconv.training.batch_iterators import StepBatches
from fastconv.training.config import get_model_recipe
from fastconv.training.data_encoder import DataEncoder, RawBatch
from fastconv.training.history import History
from fastconv.training.metrics import Metrics, compute_training_metrics
from fastconv.training.objective import LossLike, Objective, parse_loss
from fastconv.training.optimizers import SDLM, Optimizer
from fastconv.training.protocol import TrainableModel
from fastconv.training.recipe import Recipe
from fastconv.training.sample_set import SampleSet
from fastconv.training.state import Progress, TrainState
from fastconv.training.step_runner import StepRunner

RESTORE_POINT_INTERVAL = 64  # steps; each restore point copies the weights and the optimizer state


class SingleStepSession:
    """The state, and with it the optimizer's, lasts until a setting other than lr changes."""

    def __init__(self, model: TrainableModel) -> None:
        self._model_recipe = model.recipe
        self._recipe = get_model_recipe(model) or Recipe()  # with the overrides of all calls so far
        self._objective = Objective(model.graph, None, None, None)
        self._progress = Progress()
        self._state: TrainState | None = None
        self._weight_versions: list[int] | None = None  # after the last step of this state

    def train_on_batch(
        self,
        model: TrainableModel,
        batch: RawBatch,
        *,
        optimizer: Optimizer | str | None,
        lr: float | None,
        loss: LossLike,
        augmentation: Augmentation | bool | None,
        seed: int,
        threads: int | None,
    ) -> Metrics:
        if model.recipe is not self._model_recipe:
            self._model_recipe = model.recipe
            self._recipe = get_model_recipe(model) or Recipe()
        if optimizer is not None or lr is not None or augmentation is not None:
            self._recipe = self._recipe.override(optimizer=optimizer, lr=lr, augmentation=augmentation)
        if isinstance(self._recipe.optimizer, SDLM):
            raise FastconvError(
                "SDLM draws samples from the whole set for its curvature, so it needs fit(); "
                f"got optimizer={self._recipe.optimizer}"
            )

        objective = Objective(model.graph, parse_loss(loss) or model.loss, model.task, model.classes)
        if objective == self._objective:
            objective = self._objective  # it has cached its label look-up
        encoder = DataEncoder(model, objective, model.preprocessing)
        samples, _ = encoder.encode(batch)
        self._objective = encoder.objective
        encoder.record_initial_weights()
        if self._progress.step % RESTORE_POINT_INTERVAL == 0:
            encoder.record_probes(samples.x)

        runner = StepRunner(encoder.objective, encoder.preprocessing, self._recipe, threads)
        if self._state is None or self._state.runner.plan_key != runner.plan_key:
            runner.prepare(samples, samples.size)
            self._state = TrainState(model.graph, runner, self._progress, History(self._recipe))
            self._weight_versions = None
        prior_steps = encoder.provenance.step_count
        metrics = self._run_step(self._state, samples, seed, prior_steps)
        encoder.provenance = encoder.provenance.with_step_count(prior_steps + 1)
        encoder.update_model(model)
        return metrics

    def _run_step(self, state: TrainState, samples: SampleSet, seed: int, prior_steps: int) -> Metrics:
        if self._weight_versions != _get_weight_versions(state.graph):  # the weights were assigned or restored
            state.reset_restore_point(self._objective.task, include_optimizer=True)
        monitor = state.monitor
        progress = state.progress
        lr = self._recipe.optimizer.lr
        progress.base_lr = lr

        batches = StepBatches.from_batch(samples)
        sums = state.runner.run_checked_step(batches, seed, prior_steps, lr, monitor.is_acceptable)
        if divergence := monitor.diagnose_losses(sums.loss / sums.weight, progress.step):
            state.check_weights()  # if only the batch is at fault, the current weights become the restore point
            state.restore_and_raise(divergence)
        progress.step += 1
        if progress.step % RESTORE_POINT_INTERVAL == 0 or monitor.is_loss_growing:
            state.check_weights()
        self._weight_versions = _get_weight_versions(state.graph)
        return compute_training_metrics(sums.loss[0], sums.correct_count[0], sums.weight[0], samples.targets)


def _get_weight_versions(graph: Graph) -> list[int]:
    return [parameter.version for parameter in graph.parameters.values()]
