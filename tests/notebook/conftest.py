import atexit

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    # Each shell would collect the garbage as Python exits, and hundreds take minutes.
    atexit.unregister(shell.atexit_operations)
    yield shell
    InteractiveShell.clear_instance()


@pytest.fixture
def shown(shell):
    def show(function, *args, **kwargs):
        with capture_output() as captured:
            function(*args, **kwargs)
        (output,) = captured.outputs
        return output.data.get("text/html") or output.data["text/markdown"]

    return show
