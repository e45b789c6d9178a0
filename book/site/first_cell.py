# @title Install the book's package, if it is missing
def install_kernelbook(archive: str) -> None:
    import importlib.metadata
    import importlib.util
    import pathlib
    import re
    import shutil
    import subprocess
    import sys
    import tempfile

    if importlib.util.find_spec("kernelbook"):
        return
    # A browser saves a second download as "... (1).whl", and pip refuses such a name.
    true_names = {
        path: f"{match[0]}.whl"
        for path in pathlib.Path.cwd().glob("*.whl")
        if (match := re.search(r"kernelbook-[\w.]+-py3-none-any", path.name))
    }
    if not true_names and not archive:
        raise ModuleNotFoundError(
            "This notebook needs the package kernelbook. Download its wheel from the page "
            f"'Running the book', put it in {pathlib.Path.cwd()}, and run this cell again. "
            "On Colab, drag it into the Files pane."
        )
    # Asking for the versions that are already here forbids pip to replace them.
    installed = {package.name for package in importlib.metadata.distributions()}
    kept = [name for name in ("torch", "triton", "numpy") if name in installed]
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in kept]
    print(f"Installing kernelbook. Left as they are: {', '.join(pins) or 'nothing'}.")
    with tempfile.TemporaryDirectory() as folder:
        source = archive
        if true_names:
            newest = max(true_names, key=lambda path: path.stat().st_mtime)
            source = shutil.copyfile(newest, pathlib.Path(folder, true_names[newest])).as_uri()
        pip = [sys.executable, "-m", "pip", "install", f"kernelbook[book] @ {source}", *pins]
        result = subprocess.run(pip, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"pip could not install kernelbook.\n{result.stdout}{result.stderr}")
    importlib.invalidate_caches()


install_kernelbook(archive="")
