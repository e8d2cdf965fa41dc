"""The view of a training run that callbacks receive."""

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_float
from fastconv.training.protocol import TrainableModel
from fastconv.training.state import TrainState


class Run[ModelT: TrainableModel]:
    """A training run in progress. `model` is the Model whose `fit` was called.

    `epoch` and `step` count completed epochs and steps. `steps_per_epoch` and `total_steps` are None for an iterable
    of unknown length. `loss` is the current epoch's mean so far. Only `lr` can be assigned.
    """

    def __init__(self, model: ModelT, state: TrainState, steps_per_epoch: int | None, has_validation: bool) -> None:
        self.model = model
        self.history = state.history
        self.recipe = state.history.recipe
        self.epochs = self.recipe.epochs
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = steps_per_epoch and steps_per_epoch * self.epochs
        self.threads: int = state.runner.trainer.threads
        self.rank = state.runner.group.rank
        self.ranks = state.runner.group.size
        self.validates = has_validation
        self._state = state  # last: __setattr__ rejects assignments from here on

    def __setattr__(self, name: str, value: object) -> None:
        if "_state" in vars(self) and name != "lr" and not name.startswith("_"):
            raise FastconvError(f"run.{name} cannot be assigned; a callback may set run.lr, or call run.stop()")
        super().__setattr__(name, value)

    @property
    def lr(self) -> float:
        """The learning rate that the schedule multiplies, as `fit`'s lr. A new value applies from the next step."""
        return self._state.base_lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._state.progress.base_lr = validate_float("run.lr", value, 0.0)

    @property
    def loss(self) -> float:
        return self._state.mean_loss

    @property
    def epoch(self) -> int:
        return self._state.progress.epoch

    @property
    def step(self) -> int:
        return self._state.progress.step

    def stop(self) -> None:
        """Finish early."""
        self._state.is_stop_requested = True

    def interrupt(self) -> None:
        """Stop within about 50 ms and write the checkpoint. Safe from a signal handler or another thread."""
        self._state.is_interrupt_requested = True
