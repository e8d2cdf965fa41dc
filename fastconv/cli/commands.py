"""The commands' options and help texts."""

import errno
import io
import sys
import warnings
from collections.abc import Callable
from typing import Any

import click

from fastconv.cli.terminal import escape_unprintable
from fastconv.errors import FastconvError
from fastconv.version import __version__

type OptionValue = Any  # as click parsed it; the function that implements the command declares its type
type CommandFunction = Callable[..., None]
type OptionDecorator = Callable[[CommandFunction], CommandFunction]

POSITIVE_INT = click.IntRange(min=1)
NON_NEGATIVE_FLOAT = click.FloatRange(min=0)
FRACTION = click.FloatRange(0, 1, max_open=True)
CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class ErrorReportingCommand(click.Command):
    """Reports a user error as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
        warnings.filterwarnings("ignore", module="PIL")  # large images and malformed EXIF data are still read
        try:
            return super().invoke(ctx)
        except FastconvError as error:
            raise click.ClickException(escape_unprintable(error)) from None
        except MemoryError:
            raise click.ClickException("out of memory; use a smaller --batch-size or --shape, or less data") from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click exits silently
            raise click.ClickException(escape_unprintable(error)) from None


def combine_options(*decorators: OptionDecorator) -> OptionDecorator:
    def apply_options(function: CommandFunction) -> CommandFunction:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_options


version_option = click.version_option(__version__, prog_name="fastconv")
threads_option = click.option(
    "--threads", type=POSITIVE_INT, metavar="N", help="Default: the physical cores that this process may use."
)
custom_option = click.option(
    "--custom", "custom_file", metavar="FILE.py", help="The file that defines a saved model's own layers or loss."
)
normalise_option = click.option(
    "--normalise", metavar="MEAN,STD", help="Give the model or ONNX file (x - MEAN) / STD; pixels are 0..255."
)
inference_shape_option = click.option(
    "--shape", metavar="C,H,W", help="Resize the model to this input. For a dense model: the shape of its images."
)
label_column_option = click.option(
    "--label-column",
    multiple=True,
    metavar="COLUMN",
    help="A table's labels: a name, a number from 1, or last. Repeat it for several.",
)
table_syntax_options = combine_options(
    click.option("--header/--no-header", default=None, help="Whether a table has a header row. Default: inferred."),
    click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark. Default: inferred."),
)
rejection_options = combine_options(
    click.option(
        "--reject-gap",
        type=NON_NEGATIVE_FLOAT,
        metavar="X",
        help="Reject a sample if its top two scores differ by less than X.",
    ),
    click.option(
        "--reject-distance",
        type=NON_NEGATIVE_FLOAT,
        metavar="X",
        help="Reject a sample if no RBF centre is within distance X.",
    ),
)


@click.group(context_settings=CONTEXT_SETTINGS)
@version_option
def main() -> None:
    """Train convolutional networks on a CPU, and use them.

    \b
    Examples:
      fastconv train photos/ --out runs/photos
      fastconv evaluate runs/photos other-photos/
      fastconv predict runs/photos new/*.jpg
      fastconv export runs/photos photos.onnx
    """


@main.command(cls=ErrorReportingCommand, context_settings=CONTEXT_SETTINGS)
@click.argument("data", required=False)
@click.option("--test", metavar="DATA", help="Test data. Default: DATA's test split, or 20% of DATA.")
@click.option(
    "--model", metavar="MODEL", help="A preset, FILE.py:FUNCTION, or a .safetensors or .onnx file to fine-tune."
)
@click.option(
    "--pretrained/--no-pretrained", default=None, help="Whether a backbone starts from ImageNet weights. Default: yes."
)
@click.option("--weights", metavar="FILE", help="A backbone's weights as timm's .safetensors, in place of a download.")
@click.option("--epochs", type=POSITIVE_INT, metavar="N", help="Passes over the training data.")
@click.option("--batch-size", type=POSITIVE_INT, metavar="N", help="Samples in a step, over all MPI ranks.")
@click.option(
    "--optimizer",
    type=click.Choice(["sgd", "adam", "adamw", "rmsprop", "adadelta", "sdlm"], case_sensitive=False),
    help="sdlm selects the LeNet-5 paper's whole recipe.",
)
@click.option("--lr", type=NON_NEGATIVE_FLOAT, metavar="X", help="The learning rate at the schedule's peak.")
@click.option("--momentum", type=FRACTION, metavar="X", help="The momentum of sgd or rmsprop.")
@click.option("--weight-decay", type=NON_NEGATIVE_FLOAT, metavar="X", help="Weight decay, as in PyTorch.")
@click.option("--clip-norm", type=NON_NEGATIVE_FLOAT, metavar="X", help="The maximum L2 norm of the gradient.")
@click.option("--schedule", metavar="NAME", help="constant, step, cosine, one-cycle or piecewise (the paper's).")
@click.option(
    "--loss",
    metavar="NAME",
    help="cross_entropy, binary_cross_entropy, nll, focal, dice, contrastive, mse, l1, huber, half_squared, rbf_mse "
    "or rbf_map.",
)
@click.option("--augment", metavar="LIST", help="none, paper, elastic, or amounts such as shift=2,flip,rotate=10.")
@click.option("--balance-classes", is_flag=True, help="Weight each class by its inverse frequency.")
@click.option(
    "--validation-split", type=FRACTION, metavar="X", help="The fraction of the training data to validate on."
)
@click.option(
    "--early-stopping", type=POSITIVE_INT, metavar="N", help="Stop after N epochs with no better validation loss."
)
@click.option(
    "--keep-best", is_flag=True, help="Keep the epoch with the lowest validation loss, as early stopping does."
)
@click.option("--freeze", is_flag=True, help="In fine-tuning, train only a new last layer.")
@click.option("--unfreeze", is_flag=True, help="In fine-tuning, also train the layers that are frozen in the model.")
@label_column_option
@click.option(
    "--ignore-column", multiple=True, metavar="COLUMN", help="A table's column to leave out. May be repeated."
)
@click.option(
    "--keep-column", multiple=True, metavar="COLUMN", help="A feature that looks like an identifier. May be repeated."
)
@table_syntax_options
@click.option(
    "--shape",
    metavar="C,H,W",
    help="The shape of one sample; C,T for series. Images and a saved model are resized to it.",
)
@click.option(
    "--task",
    type=click.Choice(["classification", "multilabel", "regression"], case_sensitive=False),
    help="Default: inferred from the labels.",
)
@normalise_option
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="Default: 0.")
@threads_option
@click.option(
    "--out", "output_directory", metavar="DIR", help="The run directory, new or empty. Default: a new one under runs/."
)
@click.option(
    "--resume", "resume_directory", metavar="DIR", help="Continue this run to its planned end, with its own settings."
)
@custom_option
@click.option("--profile", is_flag=True, help="Print the time of each operation, and write trace.json.")
@version_option
def train(
    output_directory: str | None,
    resume_directory: str | None,
    custom_file: str | None,
    threads: int | None,
    profile: bool,
    **setting_values: OptionValue,
) -> None:
    """Train a model on DATA, test it, and write a run directory.

    DATA is a directory of images by class; IDX, npy or npz arrays; a CSV or UCR table; or one of mnist, fashion-mnist,
    kmnist and cifar10, which are downloaded once. Without it, a bundled sample of MNIST is used. The model and its
    recipe are chosen to suit the data unless you give them.

    \b
    Presets: lenet5, lenet-relu, convnet, vgg, resnet8, tdnn, mlp, textbook.
    Backbones, whose pretrained weights are downloaded once: resnet18, resnet34, resnet50, mobilenet-v2,
    mobilenet-v3-small, mobilenet-v3-large, efficientnet-b0.

    \b
    Examples:
      fastconv-train
      fastconv-train photos/ --augment shift=4,flip --early-stopping 5
      fastconv-train photos/ --model resnet18
      fastconv-train GunPoint_TRAIN.tsv --test GunPoint_TEST.tsv
      fastconv-train houses.csv --label-column price --task regression
      fastconv-train mnist --optimizer sdlm --augment paper
      fastconv-train --resume runs/photos
      mpiexec -n 4 fastconv-train cifar10
    """
    from fastconv.cli.launcher import launch_training
    from fastconv.cli.options import TrainOptions

    launch_training(TrainOptions(setting_values, output_directory, resume_directory, custom_file, threads, profile))


@main.command(cls=ErrorReportingCommand)
@click.argument("model_path", metavar="MODEL")
@click.argument("data", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
@click.option("--target-error", type=FRACTION, metavar="X", help="Find the --reject-gap that brings the error to X.")
@rejection_options
@label_column_option
@table_syntax_options
@inference_shape_option
@normalise_option
@threads_option
@custom_option
def evaluate(**options: OptionValue) -> None:
    """Evaluate MODEL on labelled DATA.

    This prints the accuracy, the metrics of each class and the confusion matrix.
    MODEL is a .safetensors or .onnx file, or a run directory. If DATA has a test split, that is used. Otherwise
    the samples that MODEL was trained on are left out.

    \b
    Examples:
      fastconv evaluate runs/photos other-photos/
      fastconv evaluate model.safetensors mnist --target-error 0.005
    """
    from fastconv.cli.evaluate_command import run_evaluation

    run_evaluation(**options)


@main.command(cls=ErrorReportingCommand)
@click.argument("model_path", metavar="MODEL")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@rejection_options
@table_syntax_options
@inference_shape_option
@normalise_option
@threads_option
@custom_option
def predict(**options: OptionValue) -> None:
    """Label new samples.

    Each INPUT is an image, a directory of them, a table or an array.
    On a terminal this prints a table. Piped, it prints CSV: input,label,confidence.

    \b
    Examples:
      fastconv predict runs/photos cat.jpg dog.png
      fastconv predict model.safetensors test.csv > labels.csv
    """
    from fastconv.cli.predict_command import run_prediction

    run_prediction(**options)


@main.command(cls=ErrorReportingCommand)
@click.argument("model_path", metavar="MODEL")
@click.argument("output_path", metavar="OUT.onnx")
@click.option("--force", is_flag=True, help="Replace OUT.onnx if it exists.")
def export(model_path: str, output_path: str, force: bool) -> None:
    """Write MODEL as ONNX, with its preprocessing and class names.

    \b
    Example:
      fastconv export runs/photos photos.onnx
    """
    from fastconv.cli.export_command import export_model

    export_model(model_path, output_path, force)


@main.command(cls=ErrorReportingCommand)
@click.argument("model", required=False)
@custom_option
def info(model: str | None, custom_file: str | None) -> None:
    """Describe this CPU and installation, or MODEL, which may be a preset.

    \b
    Examples:
      fastconv info
      fastconv info lenet5
    """
    from fastconv.cli.info_command import print_model_info, print_system_info

    if model is None:
        print_system_info()
    else:
        print_model_info(model, custom_file)
