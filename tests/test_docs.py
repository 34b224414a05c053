"""The manual's examples run, and so does the quickstart."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("guide", "ir", "models", "quantization", "scheduling", "sparsity", "testing")),
    ],
)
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


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    printed = capsys.readouterr().out
    assert "def mlp_matmul(" in printed
    assert ("eager PyTorch" if torch.cuda.is_available() else "runs in the simulator") in printed
