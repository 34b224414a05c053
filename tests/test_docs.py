"""The manual's examples run, its API reference is complete, and the quickstart runs."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import fuser

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text()])
def test_examples(page, tmp_path, monkeypatch):
    """A page's blocks run in order, those marked `gpu` only where there is one, and then any tests that they define."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python( gpu)?\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    assert blocks
    names = {}
    for needs_gpu, code in blocks:
        if torch.cuda.is_available() or not needs_gpu:
            exec(code, names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()


@pytest.mark.parametrize("module", [fuser, fuser.ops, fuser.nn, fuser.ir, fuser.schedulers], ids=lambda x: x.__name__)
def test_api_reference(module):
    """The first column of a module's section has its public names and no others, with the right parameters."""
    section = (ROOT / "docs" / "api.md").read_text().split(f"\n## `{module.__name__}`\n")[1].split("\n## ")[0]
    column = " ".join(re.findall(r"^\| (.*?) \|", section, flags=re.MULTILINE))
    listed = dict(re.findall(r"`(\w+)(\(.*?\))?`", column))
    assert set(listed) == set(module.__all__)
    for name, signature in listed.items():
        if signature:
            written = re.findall(r"[(, *]([a-z_]\w*)", signature)
            assert written == list(inspect.signature(getattr(module, name)).parameters), name


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    printed = capsys.readouterr().out
    assert "def mlp_matmul(" in printed
    assert ("eager PyTorch" if torch.cuda.is_available() else "runs in the simulator") in printed
