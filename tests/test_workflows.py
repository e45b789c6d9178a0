"""GitHub's workflows and the dev container. Neither can run here, so these read their files."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

yaml = pytest.importorskip("yaml")

FILES = sorted((ROOT / ".github" / "workflows").glob("*.y*ml"))
pytestmark = pytest.mark.skipif(not FILES, reason="this copy has no .github folder")

# BaseLoader leaves everything a string. The others read the key `on` as True.
WORKFLOWS = {path.stem: yaml.load(path.read_text(), yaml.BaseLoader) for path in FILES}
JOBS = {
    f"{name}/{key}": job
    for name, workflow in WORKFLOWS.items()
    for key, job in workflow["jobs"].items()
}


def _commands(job):
    return [step["run"] for step in job["steps"] if "run" in step]


def _dev_container():
    text = (ROOT / ".devcontainer" / "devcontainer.json").read_text()
    return json.loads(re.sub(r"^\s*//.*$", "", text, flags=re.MULTILINE))


def _dry_run(command, **variables):
    """What make would do. It must not inherit the options of a make that runs these tests."""
    program, *arguments = shlex.split(command)
    return subprocess.run(
        [program, "--dry-run", *arguments],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], **variables},
        capture_output=True,
        text=True,
    )


def test_no_fork_can_start_a_job_on_a_machine_of_ours():
    ours = [name for name, job in JOBS.items() if not str(job["runs-on"]).startswith("ubuntu-")]
    assert ours == ["gpu/test"]
    assert set(WORKFLOWS["gpu"]["on"]) <= {"push", "workflow_dispatch", "schedule"}


def test_pull_requests_are_checked_but_never_with_the_repositorys_rights():
    assert "pull_request" in WORKFLOWS["cpu"]["on"]
    assert _commands(JOBS["cpu/check"]) == [".ci/run"]
    assert os.access(ROOT / ".ci" / "run", os.X_OK)
    for workflow in WORKFLOWS.values():
        assert not {"pull_request_target", "workflow_run"} & set(workflow["on"])


def test_the_gpu_job_runs_the_notebooks_and_the_tests_one_at_a_time():
    job = JOBS["gpu/test"]
    assert "make test" in _commands(job)
    assert "continue-on-error" not in str(job)
    pytest_line = _dry_run("make test", **job["env"]).stdout.splitlines()[-1]
    assert re.search(r"pytest -n 1 .*--nbval.* book tests", pytest_line)


def test_the_gpu_job_fails_with_no_gpu():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", __file__],
        cwd=ROOT,
        env=environment | JOBS["gpu/test"]["env"] | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "not running on a GPU" in result.stderr


def test_every_make_target_exists():
    scripts = [command for job in JOBS.values() for command in _commands(job)]
    scripts.append(_dev_container()["postCreateCommand"])
    commands = {command for script in scripts for command in re.findall(r"\bmake [^&\n]+", script)}
    assert "make book" in commands
    for command in commands:
        result = _dry_run(command)
        assert result.returncode == 0, result.stderr


def test_a_notebook_under_make_lab_finds_the_kernelbook_command(tmp_path):
    programs = tmp_path / "my book" / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name, script in {"jupyter": "cd / && kernelbook doctor", "kernelbook": "echo $1"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    command = ["make", "-s", "-f", ROOT / "Makefile", "--assume-old", ".venv/.installed", "lab"]
    result = subprocess.run(
        command, cwd=programs.parents[1], env={"PATH": os.defpath}, capture_output=True, text=True
    )
    assert result.stdout == "doctor\n", result.stderr


@pytest.mark.parametrize("name", JOBS)
def test_only_the_deployment_may_write(name):
    job = JOBS[name]
    permissions = job.get("permissions", WORKFLOWS[name.split("/")[0]]["permissions"])
    if name == "pages/deploy":
        assert permissions == {"pages": "write", "id-token": "write"}
        assert _commands(job) == []
    else:
        assert permissions == {"contents": "read"}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_a_time_limit_names_its_actions_versions_and_keeps_no_token(name):
    assert "timeout-minutes" in JOBS[name]
    for step in JOBS[name]["steps"]:
        if action := step.get("uses"):
            assert re.search(r"(@v\d+|@[0-9a-f]{40}|:\d+\.\d+\.\d+)$", action)
            if action.startswith("actions/checkout@"):
                assert step["with"]["persist-credentials"] == "false"


def test_pages_publishes_what_make_book_builds_from_main_alone():
    build = JOBS["pages/build"]
    assert build["if"] == "github.ref == 'refs/heads/main'"
    assert JOBS["pages/deploy"]["needs"] == "build"
    folder = build["steps"][-1]["with"]["path"]
    assert f"{folder}/index.html" in _dry_run("make book").stdout


def test_the_dev_container_has_the_image_that_is_tested():
    dockerfile = ROOT / ".devcontainer" / _dev_container()["build"]["dockerfile"]
    images = re.findall(r"^FROM (\S+)", dockerfile.read_text(), re.MULTILINE)
    assert images == [JOBS["cpu/check"]["container"]["image"]]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on the PATH")
def test_actionlint_finds_nothing():
    command = ["actionlint", "-config-file", ".github/actionlint.yaml", *FILES]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
