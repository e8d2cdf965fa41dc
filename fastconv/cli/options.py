"""The train command's parsed options."""

from dataclasses import dataclass
from typing import Any

type SettingValues = dict[str, Any]  # by option name, with underscores: {"batch_size": 32}


@dataclass(frozen=True)
class TrainOptions:
    """`setting_values` has the options that determine the result, as click parsed them. The others are not stored."""

    setting_values: SettingValues
    output_directory: str | None
    resume_directory: str | None
    custom_file: str | None
    threads: int | None
    profile: bool

    @property
    def is_resuming(self) -> bool:
        return self.resume_directory is not None
