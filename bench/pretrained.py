"""Compare each backbone's outputs with timm's, on photos.

    python -m bench.pretrained PHOTO_DIRECTORY [--count 64] [--model NAME]

Each runs with its downloaded weights, and with random ones that timm writes to a local file.
The difference is the largest absolute one, over timm's largest absolute output.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

import fastconv as fc
from bench.tables import format_check, format_number, format_table
from fastconv.models.weight_files import fetch_weights

MAX_DIFFERENCE = 1e-3


def create_reference(backbone, pretrained=False, **settings):
    """timm's model. If `pretrained`, timm reads the file that fastconv downloads."""
    if pretrained:
        settings["pretrained_cfg_overlay"] = {"file": str(fetch_weights(backbone.repository))}
    return timm.create_model(backbone.repository.removeprefix("timm/"), pretrained=pretrained, **settings).eval()


def normalise_pixels(reference, x):
    """uint8 (N, 3, H, W) as a tensor, with the mean and deviation that timm gives for `reference`."""
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return (torch.tensor(x) / 255 - mean) / std


@torch.no_grad()
def create_random_reference(backbone, x, **settings):
    """Batch norms get random weights and the statistics of x, so that every branch contributes to the outputs."""
    torch.manual_seed(0)
    reference = create_reference(backbone, **settings)
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.2, 0.6)
            module.bias.normal_(0, 0.2)
            module.momentum = 1.0
    reference.train()(normalise_pixels(reference, x))
    return reference.eval()


@torch.no_grad()
def compare_outputs(model, reference, x):
    """The relative difference, and the fraction of x on which the top-1 classes agree."""
    expected = torch.cat([reference(batch) for batch in normalise_pixels(reference, x).split(16)]).numpy()
    actual = model(x)
    return np.abs(actual - expected).max() / np.abs(expected).max(), (actual.argmax(1) == expected.argmax(1)).mean()


def measure_backbone(backbone, x):
    reference = create_random_reference(backbone, x[:8])
    with tempfile.TemporaryDirectory() as directory:
        save_file(reference.state_dict(), Path(directory, "model.safetensors"))
        model = backbone(pretrained=directory)
    random_difference = compare_outputs(model, reference, x[:8])[0]
    try:
        difference, agreement = compare_outputs(backbone(), create_reference(backbone, pretrained=True), x)
    except fc.FastconvError as error:
        print(error, file=sys.stderr)
        difference = agreement = np.nan
    return {
        "Preset": backbone.name,
        "Repository": backbone.repository,
        "Parameters": format_number(model.count_parameters()),
        "Difference": format_number(difference, ".1e"),
        "Same top-1": format_number(agreement, ".1%"),
        "Difference, random weights": format_number(random_difference, ".1e"),
        f"Within {MAX_DIFFERENCE:g}": format_check(np.maximum(difference, random_difference), 0, MAX_DIFFERENCE),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", help="photos, in a directory for each class")
    parser.add_argument("--count", type=int, default=64, help="the number of photos")
    parser.add_argument("--model", action="append", choices=fc.models.BACKBONES, help="default: all")
    arguments = parser.parse_args()
    x = fc.load_data(arguments.directory, shape=(3, 224, 224), hold_out=False).train.x
    x = x[np.random.default_rng(0).permutation(len(x))[: arguments.count]]
    rows = [measure_backbone(fc.models.BACKBONES[name], x) for name in arguments.model or fc.models.BACKBONES]
    print(format_table(f"Outputs against timm {timm.__version__}, on {len(x)} photos", rows))


if __name__ == "__main__":
    main()
