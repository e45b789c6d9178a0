"""The interpreter gives what a GPU gave, on every generated kernel."""

import pytest

from kernelbook.runtime import INTERPRETING
from tests.interpreter.cases import CASES, GROUPS
from tests.interpreter.comparison import difference, recorded

pytestmark = pytest.mark.quick


def test_a_gpu_has_answered_just_these_cases():
    assert recorded()["device"].startswith("NVIDIA")
    assert recorded()["answers"].keys() == {case.key for case in CASES}


@pytest.mark.skipif(not INTERPRETING, reason="needs the interpreter")
@pytest.mark.parametrize("group", GROUPS)
def test_the_interpreter_agrees(group):
    found = [f"{case.name}: {how}" for case in GROUPS[group] if (how := difference(case))]
    assert not found, "\n".join(found)
