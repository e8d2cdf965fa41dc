"""Files of pretrained weights: their download from the Hugging Face Hub, and reading them."""

import os
from collections.abc import Callable
from pathlib import Path

import safetensors

from fastconv.errors import FastconvError
from fastconv.formats.archive import METADATA_KEY, NamedArrays
from fastconv.formats.atomic import PathLike

WEIGHTS_FILE = "model.safetensors"
PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pkl", ".pickle", ".tar")
NUMPY_DTYPES = ("F16", "F32", "F64", "I32", "I64")  # in safetensors' notation


def fetch_weights(repository: str, report: Callable[[str], None] | None = None) -> Path:
    """The repository's file in the Hub's cache. If it is absent, it is downloaded, with a message to `report`."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    if isinstance(cached_path := hub.try_to_load_from_cache(repository, WEIGHTS_FILE), str):
        return Path(cached_path)
    url = hub.hf_hub_url(repository, WEIGHTS_FILE)
    try:
        # Without a network this request fails at once, whereas the download would retry with back-off.
        byte_count = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
        if report:
            report(f"downloading {url} ({byte_count / 1e6:.0f} MB) to {constants.HF_HUB_CACHE}")
        return Path(hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the errors of the client's transports have no common base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FastconvError(
            f"cannot download the pretrained weights {repository} ({cause:.200}). Fetch {url} and give that file as "
            "pretrained=PATH or --weights PATH, or train from scratch with pretrained=False or --no-pretrained"
        ) from error


def resolve_weights_path(source: PathLike) -> Path:
    """`source` is a file, or a directory that has WEIGHTS_FILE."""
    path = Path(source).expanduser()
    path = path / WEIGHTS_FILE if path.is_dir() else path
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise FastconvError(
            f"cannot load {path}: a {path.suffix} file is a pickle, which could run code. Convert it in PyTorch with "
            f"safetensors.torch.save_file(torch.load({os.fspath(path)!r}, weights_only=True), {WEIGHTS_FILE!r})"
        )
    if not path.is_file():
        raise FastconvError(f"there is no file of pretrained weights at {path}")
    return path


def read_weights(path: Path) -> NamedArrays:
    try:
        with safetensors.safe_open(path, "np") as file:
            if METADATA_KEY in (file.metadata() or {}):
                raise FastconvError(
                    f"{path} is a fastconv model with its own preprocessing, not a state_dict; "
                    "open it with fc.load, or give it as --model"
                )
            keys = file.keys()
            for key in keys:
                if (dtype := file.get_slice(key).get_dtype()) not in NUMPY_DTYPES:
                    raise FastconvError(f"cannot load {path}: {key!r} has the dtype {dtype}; save it as float32")
            return {key: file.get_tensor(key) for key in keys}
    except OSError as error:
        raise FastconvError(f"cannot load {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise FastconvError(f"cannot load {path}: it is damaged or not a safetensors file ({error})") from None
