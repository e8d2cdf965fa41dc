"""Executes compiled programs on the thread pool: the trainer, the predictor and the profiler."""

from fastconv.compiler.request import OptimizerConfig
from fastconv.executor.batches import Batches
from fastconv.executor.cancellation import SLOW_STEP_SECONDS, CancelCheck, Cancelled
from fastconv.executor.losses import compute_sample_losses
from fastconv.executor.peak import measure_fma_peak
from fastconv.executor.predictor import Predictor
from fastconv.executor.profiler import Profile, ProfileRow, profile
from fastconv.executor.trainer import Trainer
