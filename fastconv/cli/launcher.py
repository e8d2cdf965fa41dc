"""The process of a training run: MPI initialisation, signal handlers, garbage collection and the exit status."""

import gc
import sys
import traceback

from fastconv.cli.mpi import join_world
from fastconv.cli.options import TrainOptions
from fastconv.cli.signals import SignalHandler
from fastconv.cli.streams import ignore_output_errors
from fastconv.cli.terminal import print_message
from fastconv.errors import FastconvError


def launch_training(options: TrainOptions) -> None:
    signal_handler = SignalHandler()
    sys.warnoptions.append("ignore:resource_tracker")  # it cleans up the image workers' resources after os._exit
    with ignore_output_errors(), signal_handler.handle_signals():
        comm = join_world()
        gc.disable()  # start-up allocates millions of long-lived objects
        try:
            from fastconv.cli.train_command import run_training

            is_complete = run_training(options, comm, signal_handler)
        except FastconvError:  # raised on every rank, and printed by rank 0
            if comm is not None and comm.Get_rank():
                sys.exit(1)
            raise
        except Exception as error:
            if comm is None:
                raise
            traceback.print_exc()
            print_message(f"rank {comm.Get_rank()} failed, so all ranks stop: {error!r}")
            comm.Abort(1)
        finally:
            gc.freeze()  # the collection at exit would traverse all those objects
            if "torch" in sys.modules:  # its extensions would report frozen objects as leaks at exit
                gc.unfreeze()
            gc.enable()
        if not is_complete:
            if comm is None:
                signal_handler.exit_process()
            signal_handler.before_exit()
            sys.exit(signal_handler.exit_status)
