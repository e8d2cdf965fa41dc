"""The benchmark cases, and their goals for the speedup over the fastest peer."""

from dataclasses import dataclass
from typing import NamedTuple

AUGMENTATIONS = {
    "shifts+flips": {"shift": 2, "flip": True},
    "affine": {"shift": 2, "rotate": 10, "scale": 0.1, "squeeze": 0.1, "shear": 0.1},
    "elastic": {"elastic": 1.5},
}


@dataclass(frozen=True)
class Case:
    net: str
    batch_size: int
    task: str = "train"  # or "predict"
    optimizer: str = "sgd"  # or "adam"
    thread_count: int | None = None  # None uses all cores
    rank_count: int = 1
    augmentation: str | None = None
    profile: bool = False
    sample_count: int | None = None  # if set, one epoch of this size is timed in a separate process

    def __str__(self):
        """The case's key in result files, which --case matches: NET:BATCH_SIZE and the non-default options."""
        defaults = Case(self.net, self.batch_size)._get_options()
        options = [f"{key}={value}" for key, value in self._get_options().items() if value != defaults[key]]
        return " ".join([f"{self.net}:{self.batch_size}", *options])

    def _get_options(self):
        return {
            "task": self.task,
            "optimizer": self.optimizer,
            "threads": self.thread_count,
            "ranks": self.rank_count,
            "augmentation": self.augmentation,
            "profile": self.profile,
            "samples": self.sample_count,
        }


class SpeedupGoal(NamedTuple):
    floor: float  # the required speedup
    target: float | None = None  # the desired speedup


REFERENCE_CASES = {
    Case("lenet-tanh", 128): SpeedupGoal(4, 6),
    Case("lenet-tanh", 32): SpeedupGoal(5, 8),
    Case("lenet-tanh", 1): SpeedupGoal(4, 10),
    Case("lenet-relu", 128): SpeedupGoal(4, 6),
    Case("convnet", 128): SpeedupGoal(2, 3.5),
    Case("wide", 64): SpeedupGoal(2, 3.5),
    Case("vgg", 128): SpeedupGoal(2, 3),
    Case("mlp", 128): SpeedupGoal(1.5, 2),
}
REFERENCE_PEAK_GFLOPS = 535  # of the CPU on which those floors were set

EXTENDED_CASES = dict.fromkeys(
    [
        Case("preset/resnet8", 64),
        Case("preset/tdnn", 64),
        Case("separable", 64),
        Case("photos", 32),
        Case("convnet", 64),
        Case("convnet", 50),
        Case("convnet", 64, optimizer="adam"),
        Case("wide", 50),
        Case("wide", 64, optimizer="adam"),
    ],
    SpeedupGoal(2),
)

THREAD_CASES = [
    Case("preset/lenet5", 64),
    Case("preset/convnet", 128),
    Case("preset/vgg", 64),
    Case("preset/resnet8", 64),
    Case("resnet18:64", 64),
    Case("resnet18:224", 16),
    Case("mobilenet_v2:128", 32),
]

REPLAY_CASES = {  # at default batch sizes, with the required speedup for some worker counts
    Case("preset/lenet5", 64): {16: 6},
    Case("preset/convnet", 128): {16: 12},
    Case("preset/vgg", 64): {16: 12},
    Case("preset/resnet8", 64): {16: 12},
    Case("resnet18:64", 64): {16: 12},
    Case("resnet18:224", 32): {16: 12},
    Case("resnet18:224", 64): {16: 12, 64: 36},
    Case("mobilenet_v2:128", 32): {16: 12},
    Case("mobilenet_v2:224", 32): {16: 12},
}

PREDICTION_CASES = {
    Case("lenet-tanh", 256, "predict"): SpeedupGoal(2),
    Case("lenet-relu", 256, "predict"): SpeedupGoal(2),
    Case("convnet", 256, "predict"): SpeedupGoal(2),
    Case("vgg", 256, "predict"): SpeedupGoal(1.5),
}
LATENCY_CASES = [Case("lenet-tanh", 1, "predict"), Case("lenet-relu", 1, "predict")]
