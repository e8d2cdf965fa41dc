"""The resources that the stages of a training run share."""

import os
import shlex
import subprocess
from pathlib import Path

from fastconv.cli.model_files import has_custom_classes
from fastconv.cli.mpi import Communicator
from fastconv.cli.options import TrainOptions
from fastconv.cli.run_directory import CHECKPOINT_FILE, RunDirectory
from fastconv.cli.signals import SignalHandler
from fastconv.cli.terminal import Console
from fastconv.errors import FastconvError
from fastconv.training import Model
from fastconv.training.distributed import ProcessGroup


class RunContext:
    """One for each MPI rank. Only rank 0 has a `directory`, and a `console` that prints."""

    path: Path  # of the run directory, on every rank; set by `open_directory`

    def __init__(self, options: TrainOptions, comm: Communicator | None, signal_handler: SignalHandler) -> None:
        self.options = options
        self.comm = comm
        self.signal_handler = signal_handler
        self.group = ProcessGroup(comm)
        self.is_root = self.group.rank == 0
        self.console = Console(is_enabled=self.is_root)
        self.directory: RunDirectory | None = None
        # These two determine whether the printed resume command has --custom.
        self.custom_file = options.custom_file
        self.model: Model | None = None
        signal_handler.before_exit = self._report_interruption

    @property
    def checkpoint_path(self) -> Path:
        return self.path / CHECKPOINT_FILE

    def open_directory(self) -> None:
        """Collective. Create or reopen the run directory on rank 0, and broadcast its path."""
        with self.group.share_errors():
            if self.options.resume_directory is not None:
                path = _resolve_resume_path(self.options.resume_directory, self.options.output_directory)
                self.directory = RunDirectory.reopen(path) if self.is_root else None
            elif self.is_root:
                self.directory = RunDirectory.create(self.options.output_directory)
        root_path = self.group.all_gather(self.directory.path if self.directory else None)[0]
        assert root_path is not None  # rank 0 has the directory
        self.path = root_path

    def close(self) -> None:
        self.console.clear_progress()
        if self.directory:
            self.directory.close()

    def _report_interruption(self) -> None:
        """A signal handler may call this at any stage."""
        if self.directory is None:
            return
        self.directory.close()
        path = self.directory.path
        if (path / CHECKPOINT_FILE).exists():
            self.console.print_message(f"interrupted; continue with: {self._format_resume_command(path)}")
        else:
            self.console.print_message("interrupted before training began")

    def _format_resume_command(self, path: Path) -> str:
        arguments = ["fastconv-train", "--resume", str(path)]
        if self.group.size > 1:
            arguments = ["mpiexec", "-n", str(self.group.size), *arguments]
        if self.custom_file and (self.model is None or has_custom_classes(self.model)):
            arguments += ["--custom", self.custom_file]
        return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _resolve_resume_path(resume_directory: str, output_directory: str | None) -> Path:
    """--resume may also name the checkpoint in the run directory."""
    path = Path(resume_directory).expanduser()
    if path.name == CHECKPOINT_FILE:
        path = path.parent
    if output_directory is not None and Path(output_directory).expanduser().resolve() != path.resolve():
        raise FastconvError(f"a resumed run writes to its own directory {path}, so omit --out {output_directory}")
    return path
