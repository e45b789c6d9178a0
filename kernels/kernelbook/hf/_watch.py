"""A quick way to be sure that nothing in some modules has changed.

`replay.snapshot` walks through a model, and describes all that it finds. With LoRA that takes
about as long as a small step does. But the walk could go another way only if a container on it
had changed. So this remembers the containers, and compares what they hold by identity, in C.
"""

import operator
import sys
from collections.abc import Sequence
from itertools import chain
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as every_module

from kernelbook.hf.replay import PLAIN, describe_tensor, holds_settings, torchs_settings


class Watch:
    """It sees all that a snapshot does, and hooks. It also takes an equal value for a change."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self._modules = modules
        self._tensors: list[Tensor] = []
        self._found: dict[int, Any] = {}  # containers, by id
        for module in modules:
            self._search(vars(module))
        for name, value in vars(every_module).items():
            if name.startswith("_global_"):  # the hooks that every module has
                self._search(value)
        self._containers = list(self._found.values())
        kinds = set(map(type, modules))
        self._containers += [vars(sys.modules.get(kind.__module__, kind)) for kind in kinds]
        # A class may inherit its forward.
        self._containers += map(vars, {base for kind in kinds for base in kind.__mro__})
        # Most are empty tables of hooks, whose lengths say all.
        self._views = list(filter(None, self._containers))
        self._views += [
            view.values() for view in self._views if isinstance(view, dict | MappingProxyType)
        ]
        self._objects, self._facts = list(chain(*self._views)), self._look()

    def sees_a_change(self) -> bool:
        is_same = map(operator.is_, chain(*self._views), self._objects)
        return self._look() != self._facts or not all(is_same)

    def _look(self) -> list[Any]:
        return [
            list(map(len, self._containers)),
            list(map(type, self._modules)),
            [(describe_tensor(x), x.requires_grad) for x in self._tensors],
            torchs_settings(),
        ]

    def _search(self, value: Any) -> None:
        if id(value) in self._found:
            return
        if isinstance(value, (dict, list, tuple, set)):
            self._found[id(value)] = value
            for item in value.values() if isinstance(value, dict) else value:
                if type(item) not in PLAIN:
                    self._search(item)
        elif isinstance(value, Tensor):
            self._tensors.append(value)
        elif holds_settings(value):
            self._search(vars(value))
