"""The package works from a wheel, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_only_fuser_and_runs_the_quickstart(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")} == {"fuser"}

    script = (
        f"import runpy, fuser; runpy.run_path({str(ROOT / 'examples' / 'quickstart.py')!r}); print(fuser.ir.__file__)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=site, check=True, capture_output=True, text=True
    ).stdout
    assert "matches torch" in printed
    assert printed.splitlines()[-1] == str(site / "fuser" / "ir" / "__init__.py")
