"""Imports point down only and form no cycle."""

import ast
import graphlib

import pytest

from fastconv.runtime import cache
from tests.interpreter import ROOT

PACKAGE = ROOT / "fastconv"
ALLOWED_IMPORTS = {
    "runtime": set(),
    "simd": {"runtime"},
    "microkernels": {"runtime", "simd"},
    "planning": {"microkernels", "runtime"},
    "graph": {"planning", "runtime"},
    "kernels": {"microkernels", "planning", "runtime", "simd"},
    "compiler": {"graph", "microkernels", "planning", "runtime"},
    "executor": {"compiler", "graph", "microkernels", "runtime"},
    "formats": {"graph", "planning", "runtime"},
    "data": {"graph", "runtime"},
    "training": {"data", "executor", "formats", "graph", "runtime"},
    "models": {"data", "formats", "graph", "runtime", "training"},
    "cli": {"data", "executor", "formats", "graph", "models", "runtime", "training"},
}
PEERS = {"torch", "jax", "tensorflow", "onnxruntime", "scipy", "cv2"}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def list_imports(module):
    """Every module that `module` imports, within functions and for type checking too."""
    imports = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in MODULES else node.module for name in names}
    return imports


IMPORTS = {module: list_imports(module) for module in MODULES}


def get_package(module):
    return module.split(".")[1] if module.startswith("fastconv.") else None


def list_package_imports(package):
    return {name for module, names in IMPORTS.items() if get_package(module) == package for name in names}


def test_every_package_is_listed():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == ALLOWED_IMPORTS.keys()


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_point_down(package):
    imports = list_package_imports(package)
    libraries = {name.split(".")[0] for name in imports}
    assert set(map(get_package, imports)) & ALLOWED_IMPORTS.keys() <= ALLOWED_IMPORTS[package] | {package}
    assert package in ("runtime", "simd") or "llvmlite" not in libraries


def test_peers_are_imported_only_to_read_their_models():
    uses = {(module, name.split(".")[0]) for module, names in IMPORTS.items() for name in names}
    assert {use for use in uses if use[1] in PEERS} == {("fastconv.formats.torch.dependency", "torch")}


@pytest.mark.parametrize("dependencies", [ALLOWED_IMPORTS, IMPORTS], ids=["packages", "modules"])
def test_imports_form_no_cycle(dependencies):
    order = list(graphlib.TopologicalSorter(dependencies).static_order())  # raises CycleError, which lists the cycle
    assert dependencies.keys() <= set(order)


def test_graph_does_not_reach_numba():
    reached = set()
    pending = {"fastconv.graph"}
    while pending:
        reached |= pending
        pending = {name for module in pending for name in IMPORTS.get(module, ())} - reached
    assert not {name.split(".")[0] for name in reached} & {"numba", "llvmlite"}


def test_cache_key_covers_all_that_cached_functions_can_read():
    """The JIT decorators appear only in hashed sources, and those import constants only from hashed sources."""
    hashed = {module for module, file in MODULES.items() if file in set(cache.find_compiled_sources())}
    for module, file in MODULES.items():
        if any(
            decorator in file.read_text(encoding="utf-8") for decorator in ("jit_entry", "jit_internal", "jit_inline")
        ):
            assert module in hashed
            # The adapter in encoding.py closes over its argument types alone.
            assert IMPORTS[module] & MODULES.keys() <= hashed or module == "fastconv.executor.encoding"
