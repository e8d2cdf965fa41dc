"""The disk cache of compiled code.

Numba's own cache is keyed on the defining file alone, shares an unlocked index between writers, and needs a
writable directory. This one is keyed on every compiled source and on the CPU, writes each function atomically to one
checksummed file, and is skipped where it cannot be read or written.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy
import platformdirs
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from fastconv.runtime import cpu
from fastconv.runtime.type_aliases import Signature, TargetContext

PACKAGE = Path(__file__).parent.parent
# These define no cached function and nothing that one reads; tests/test_layering.py checks that.
UNCOMPILED_PACKAGES = {"cli", "compiler", "data", "formats", "graph", "models", "training"}
CHECKSUM_BYTES = 32


def _compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def find_compiled_sources() -> list[Path]:
    """Every source outside UNCOMPILED_PACKAGES, so a new or moved file is part of the key without being listed."""
    sources = []
    for directory, subdirectories, names in PACKAGE.walk():
        if directory == PACKAGE:
            subdirectories[:] = set(subdirectories) - UNCOMPILED_PACKAGES
        sources += [directory / name for name in names if name.endswith(".py")]
    return sorted(sources)


def compute_cache_key() -> str:
    """A hash of the library versions, the target, and the relative path and content of each compiled source."""
    versions = sys.version, numba.__version__, llvmlite.__version__, numpy.__version__
    target = cpu.NAME, cpu.FEATURES, cpu.L1_BYTES, cpu.L2_BYTES, int(numba.config.OPT), numba.config.BOUNDSCHECK
    sources = find_compiled_sources()
    relative_paths = [str(path).removeprefix(str(PACKAGE)) for path in sources]
    header = repr((versions, target, relative_paths)).encode()
    return _compute_digest(header + b"".join(path.read_bytes() for path in sources)).hex()[:20]


@functools.cache
def get_cache_directory() -> Path:
    """This build's directory: under FASTCONV_CACHE_DIR, else NUMBA_CACHE_DIR, else the user's cache directory."""
    root = os.environ.get("FASTCONV_CACHE_DIR") or numba.config.CACHE_DIR or platformdirs.user_cache_dir("fastconv")
    return Path(root, f"compiled-{compute_cache_key()}")


class FunctionCache(caching.NullCache):
    """The cache of one function, with one file for each signature. `qualified_name` must be unique."""

    def __init__(self, qualified_name: str) -> None:
        self.qualified_name = qualified_name

    def _get_path(self, signature: Signature) -> Path:
        short_name = self.qualified_name.rpartition(".")[2][:60]
        digest = _compute_digest(f"{self.qualified_name}{signature}".encode())
        return get_cache_directory() / f"{short_name}-{digest.hex()[:20]}"

    def load_overload(self, signature: Signature, context: TargetContext) -> CompileResult | None:
        try:
            content = self._get_path(signature).read_bytes()
        except OSError:
            return None
        payload = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != _compute_digest(payload):
            return None
        rtsys.initialize(context)  # sufficient for loaded code; context.refresh() would import all of Numba, and SciPy
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:
            raise RuntimeError(f"{self.qualified_name} cannot be cached: its code contains a process-specific address")
        payload = serialize.dumps(result._reduce())
        path = self._get_path(signature)
        temporary_path = path.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                temporary_path.write_bytes(_compute_digest(payload) + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
