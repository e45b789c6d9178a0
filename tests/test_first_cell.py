"""Which file the notebooks' first cell gives to pip. tests/site/test_downloads.py installs it."""

import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from tests.helpers import ROOT

STEM = "kernelbook-0.1.0-py3-none-any"


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs the cell as if the package were missing. Returns the wheel's name and its contents."""
    given = []

    def pip(command, **options):
        url = command[4].removeprefix("kernelbook[book] @ ")
        wheel = Path(unquote(urlparse(url).path))
        given.extend([wheel.name, wheel.read_text()])
        return subprocess.CompletedProcess(command, 0)

    def run():
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            patch.setattr(importlib.metadata, "distributions", list)
            patch.setattr(subprocess, "run", pip)
            runpy.run_path(ROOT / "book/site/first_cell.py")
        return given

    return run


@pytest.mark.parametrize("saved_as", ["{}", "{} (1)", "{}(2)", "{}-2", "{} copy", "Copy of {}"])
def test_the_newest_wheel_is_installed_under_its_true_name(run_cell, tmp_path, saved_as):
    (older := tmp_path / "kernelbook-0.0.9-py3-none-any.whl").write_text("older")
    os.utime(older, (0, 0))
    (saved := tmp_path / f"{saved_as.format(STEM)}.whl").write_text("newer")
    assert run_cell() == [f"{STEM}.whl", "newer"]
    assert set(tmp_path.iterdir()) == {older, saved}


def test_other_wheels_and_unfinished_downloads_are_passed_over(run_cell, tmp_path):
    (tmp_path / "other-1.0-py3-none-any.whl").touch()
    (tmp_path / f"{STEM}.whl.crdownload").touch()
    with pytest.raises(ModuleNotFoundError, match="Download its wheel"):
        run_cell()
