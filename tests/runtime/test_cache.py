"""The compile cache is invalidated by every change of source, and tolerates races, corruption and write errors."""

import shutil

import pytest

from fastconv.runtime import cache
from tests.interpreter import ROOT, run_python_code, start_python, wait_for_output

RELU_SCRIPT = """
import numpy as np
from numba.core import event
from fastconv import kernels as K
with event.install_recorder("numba:run_pass") as passes:
    print(K.relu(np.float32([-1, 2])).tolist(), "compiled" if passes.buffer else "loaded")
"""
COMPILED = "[0.0, 2.0] compiled\n"
LOADED = "[0.0, 2.0] loaded\n"


@pytest.fixture
def install_directory(tmp_path):
    shutil.copytree(ROOT / "fastconv", tmp_path / "fastconv", ignore=shutil.ignore_patterns("__pycache__", "sample"))
    return tmp_path


@pytest.fixture
def package_copy(install_directory, monkeypatch):
    """A copy of the package, from which this process computes the cache key."""
    monkeypatch.setattr(cache, "PACKAGE", install_directory / "fastconv")
    return cache.PACKAGE


def test_concurrent_first_runs_fill_cache_and_corrupt_entries_are_recompiled(tmp_path):
    processes = [start_python("-c", RELU_SCRIPT, FASTCONV_CACHE_DIR=tmp_path) for _ in range(8)]
    assert {*map(wait_for_output, processes)} <= {COMPILED, LOADED}
    assert run_python_code(RELU_SCRIPT, FASTCONV_CACHE_DIR=tmp_path) == LOADED
    for index, path in enumerate(sorted(tmp_path.glob("*/*"))):
        data = path.read_bytes()
        path.write_bytes([b"", data[:-9], data[:500] + bytes(500) + data[1000:], data][index % 4])
    assert [run_python_code(RELU_SCRIPT, FASTCONV_CACHE_DIR=tmp_path) for _ in range(2)] == [COMPILED, LOADED]


def test_edit_of_transitive_dependency_invalidates_cache(install_directory):
    options = {"cwd": install_directory, "FASTCONV_CACHE_DIR": install_directory / "cache"}
    assert run_python_code(RELU_SCRIPT, **options) == COMPILED
    source = install_directory / "fastconv" / "simd" / "tile.py"
    source.write_text(source.read_text().replace("(builder, x, low, low, x)", "(builder, x, low, x, low)"))
    assert run_python_code(RELU_SCRIPT, **options) == "[-1.0, 0.0] compiled\n"


@pytest.mark.parametrize(
    "relative_path", ["added.py", "simd/added.py", "kernels/data/added.py", "added_package/added.py"]
)
def test_key_covers_new_source(package_copy, relative_path):
    keys = [cache.compute_cache_key()]
    source = package_copy / relative_path
    source.parent.mkdir(exist_ok=True)
    for text in "VALUE = 1\n", "VALUE = 2\n":
        source.write_text(text)
        keys.append(cache.compute_cache_key())
    assert len(set(keys)) == 3


@pytest.mark.parametrize("relative_path", ["simd/tiles.py", "added_package/tile.py"])
def test_key_covers_moved_source(package_copy, relative_path):
    keys = [cache.compute_cache_key()]
    source = package_copy / relative_path
    source.parent.mkdir(exist_ok=True)
    (package_copy / "simd" / "tile.py").rename(source)
    keys.append(cache.compute_cache_key())
    source.write_text(source.read_text() + "VALUE = 1\n")
    keys.append(cache.compute_cache_key())
    assert len(set(keys)) == 3


def test_key_ignores_install_directory_and_uncompiled_packages(package_copy, monkeypatch):
    (package_copy / "cli" / "added.py").write_text("VALUE = 1\n")
    key_of_copy = cache.compute_cache_key()
    monkeypatch.setattr(cache, "PACKAGE", ROOT / "fastconv")
    assert cache.compute_cache_key() == key_of_copy


def test_cache_directory_depends_on_cpu():
    code = "from fastconv.runtime import cache; print(cache.get_cache_directory())"
    assert run_python_code(code) == run_python_code(code) != run_python_code(code, NUMBA_CPU_NAME="generic")


def test_unwritable_cache_is_skipped(install_directory):
    regular_file = install_directory / "a file"
    regular_file.touch()  # even root cannot create a directory below it
    unset_variables = dict.fromkeys(["FASTCONV_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"])
    variables = {"HOME": regular_file / "home", "PYTHONDONTWRITEBYTECODE": 1, **unset_variables}
    expected_paths = set(install_directory.rglob("*"))
    assert run_python_code(RELU_SCRIPT, cwd=install_directory, **variables) == COMPILED
    assert set(install_directory.rglob("*")) == expected_paths
