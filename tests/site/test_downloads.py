"""A reader with no checkout: the site's downloads, and a Python that lacks the package."""

import importlib.metadata
import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.site import test_site

address, browser, tab, page = test_site.address, test_site.browser, test_site.tab, test_site.page
pytestmark = test_site.pytestmark


class Reader:
    """Like Colab, it has torch, Triton and Jupyter. They are links, so nothing is downloaded."""

    def __init__(self, root):
        self.home, self.prefix = root / "home", root / "python"
        self.home.mkdir()
        venv.create(self.prefix, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": self.prefix}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "kernelbook" not in entry.name and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)

    def python(self, *arguments):
        ours = ("PYTHONPATH", "TRITON_INTERPRET", "KERNELBOOK_", "PIP_")
        variables = {name: v for name, v in os.environ.items() if not name.startswith(ours)}
        variables |= {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
        variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{variables['PATH']}"
        command = [self.prefix / "bin/python", *arguments]
        return subprocess.run(command, cwd=self.home, env=variables, capture_output=True, text=True)

    def download(self, page, label):
        page.goto("book/running.html")
        with page.expect_download() as download:
            page.locator(".kb-downloads").get_by_role("link", name=label).click()
        path = self.home / download.value.suggested_filename
        download.value.save_as(path)
        return path

    def run(self, notebook):
        code = (
            "import nbclient, nbformat, sys; "
            "print(nbformat.writes(nbclient.execute(nbformat.read(sys.argv[1], 4))))"
        )
        return self.python("-c", code, notebook)


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    assert "No module named 'kernelbook'" in reader.python("-c", "import kernelbook").stderr
    return reader


def test_every_notebook_is_offered_as_it_is_committed(page):
    page.goto("book/running.html")
    links = page.locator(".kb-downloads a[href$='.ipynb']").evaluate_all(
        "links => links.map(a => a.href)"
    )
    offered = {link.split("/_sources/")[1]: page.request.get(link).json() for link in links}
    committed = {
        str(path.relative_to(ROOT)): json.loads(path.read_text())
        for path in ROOT.glob("book/[!.]*/*.ipynb")
    }
    assert offered == committed


def test_a_notebook_installs_the_wheel_and_runs_and_leaves_torch_alone(page, reader):
    notebook = reader.download(page, "2. First kernels")
    assert "Download its wheel from the page 'Running the book'" in reader.run(notebook).stderr

    wheel = reader.download(page, "The package")
    wheel.rename(wheel.with_stem(f"{wheel.stem} (1)"))  # as a browser names a second download
    before = set(reader.packages.iterdir())
    result = reader.run(notebook)
    assert result.returncode == 0, result.stderr
    assert f"Left as they are: torch=={importlib.metadata.version('torch')}" in result.stdout
    assert "kb-figure" in result.stdout
    changed = before ^ set(reader.packages.iterdir())
    assert {path.name.split("-")[0] for path in changed} == {"kernelbook"}


def test_a_triton_that_is_too_old_is_refused_and_not_replaced(page, reader):
    (real,) = reader.packages.glob("triton-*.dist-info")
    real.unlink()
    old = reader.packages / "triton-3.2.0.dist-info"
    old.mkdir()
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: triton\nVersion: 3.2.0\n")

    reader.download(page, "The package")
    before = set(reader.packages.iterdir())
    result = reader.python(ROOT / "book/site/first_cell.py")
    assert "pip could not install kernelbook" in result.stderr
    assert "triton==3.2.0" in result.stderr
    assert set(reader.packages.iterdir()) == before
