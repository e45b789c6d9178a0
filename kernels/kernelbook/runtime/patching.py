"""Replaces an attribute for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within this, `owner.name` is `value`. One that was inherited is inherited again after."""
    is_own = name in vars(owner)
    before = vars(owner)[name] if is_own else getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if is_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
