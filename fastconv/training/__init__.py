"""Models and their training. Numba is imported only when a model first computes.

Training flows one way: Model -> TrainConfig and BatchIterator -> TrainingLoop -> StepRunner -> the executor's Trainer.
All that it changes is in one TrainState.
"""

from fastconv.training.callbacks import Callback, EarlyStopping, KeepBest, Profiler, ReduceLROnPlateau
from fastconv.training.divergence import DivergenceError
from fastconv.training.history import History
from fastconv.training.model import Model, Sequential, from_torch, load
from fastconv.training.optimizers import OPTIMIZERS, SDLM, SGD, Adadelta, Adam, AdamW, Optimizer, RMSprop
from fastconv.training.recipe import Recipe
from fastconv.training.rejection import RejectionCurve, rejection_curve
from fastconv.training.run import Run
from fastconv.training.schedules import SCHEDULES, Constant, Cosine, OneCycle, Piecewise, Schedule, StepDecay
from fastconv.training.tensorboard import TensorBoard
