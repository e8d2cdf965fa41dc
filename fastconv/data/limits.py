"""The size limits of the readers, and their directory on disk."""

import os
from pathlib import Path

from fastconv.runtime.resources import require_memory

MAX_TABLE_COLUMNS = 50_000


def get_data_directory() -> Path:
    """The cache directory for downloads and for temporary copies of large arrays."""
    import platformdirs

    return Path(os.environ.get("FASTCONV_DATA_DIR") or platformdirs.user_cache_path("fastconv") / "data")


def require_data_memory(byte_count: int, purpose: str) -> None:
    hint = "use fewer or smaller samples, or save them as .npy files, which are read from disk as needed"
    require_memory(byte_count, purpose, hint)
