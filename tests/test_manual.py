"""Each page's `python` code blocks run, and its relative links resolve. Blocks marked `py` are not run."""

import re

import pytest

from tests.interpreter import ROOT, start_python, wait_for_output

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "bench" / "README.md"])


def extract_python(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


@pytest.mark.parametrize("page", [*filter(extract_python, PAGES)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    if page.stem == "onnx":
        pytest.importorskip("onnx")
        pytest.importorskip("onnxruntime")
    if page.stem == "porting":
        pytest.importorskip("torch")
    (tmp_path / "page.py").write_text(extract_python(page), encoding="utf-8")
    wait_for_output(start_python("page.py", cwd=tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
