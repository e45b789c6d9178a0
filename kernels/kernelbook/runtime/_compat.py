"""The differences between Triton's versions, and the private API that inspecting a kernel needs.

Tested on Triton 3.6, 3.8 and 3.9 by tests/runtime and tests/inspection.
"""

import contextlib
import copy
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelbook.runtime._mode import INTERPRETING
from kernelbook.runtime.patching import patched

_BEFORE_3_9 = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))

HAS_BLOCK_POINTERS = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))

# Triton 3.9 deprecates the option.
_CAN_REORDER = tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.", "3.8.")))


@triton.jit
def in_groups_of_8(block):  # type: ignore[no-untyped-def]
    """A block as [length / 8, 8], for when it does not matter which elements share a group.

    Where Triton lets it, each thread groups its own elements, even if they are not adjacent.
    """
    if _CAN_REORDER:
        groups = block.reshape(block.shape[0] // 8, 8, can_reorder=True)
    else:
        groups = block.reshape(block.shape[0] // 8, 8)
    return groups


def keep_fusing_multiply_adds() -> None:
    """Asks for `a * b + c` as one instruction, in this package's kernels and no others.

    That is the default up to Triton 3.9, which warns that it will stop being so. The method runs
    only when a kernel is about to be compiled, so no launch pays for this.
    """
    if _BEFORE_3_9:
        return
    pack_args = JITFunction._pack_args

    def pack_with_fusion(kernel: JITFunction, backend: Any, options: dict, *args: Any) -> Any:
        is_ours = kernel.__module__.startswith("kernelbook.")
        if is_ours and "TRITON_DEFAULT_FP_FUSION" not in os.environ:
            options = {"enable_fp_fusion": True} | options
        return pack_args(kernel, backend, options, *args)

    JITFunction._pack_args = pack_with_fusion


def is_kernel(value: Any) -> bool:
    """Whether it is launched as `value[grid](...)`."""
    return hasattr(value, "fn") and hasattr(value, "__getitem__")


def python_function(kernel: Any) -> Any:
    """The function under `@triton.jit` and any other decorators."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return inspect.unwrap(kernel)


@contextlib.contextmanager
def compiling_for(
    architecture: int | str,
    around: Callable[[Any], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Iterator[list[Any]]:
    """Turns each launch into a compilation for sm_<architecture>, and collects the results.

    The launch goes through Triton's own argument specialisation, so what is compiled here is
    what a GPU would run. Each compilation happens inside `around(kernel)`. A string names one of
    AMD's architectures that have 64 threads in a warp, such as "gfx942".
    """
    vendor, warp_size = ("hip", 64) if isinstance(architecture, str) else ("cuda", 32)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(vendor, architecture, warp_size),
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
    )
    compiled: list[Any] = []

    def compile_only(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kw: Any) -> None:
        *_, backend, bind = kernel.device_caches[f"sm_{architecture}"]
        source, options = _specialise(kernel, backend, bind, args, kw)
        with around(kernel):
            compiled.append(triton.compile(source, driver.get_current_target(), vars(options)))

    with (
        _interpreter_set_aside() if INTERPRETING else contextlib.nullcontext(),
        patched(triton.runtime.driver, "_active", driver),
        patched(JITFunction, "run", compile_only),
        patched(Autotuner, "run", run_without_searching),
    ):
        yield compiled


def _specialise(
    kernel: JITFunction, backend: Any, bind: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    """The first half of `JITFunction.run`, which the interpreter's corrections have replaced."""
    kwargs["debug"] = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
    for knob in ("instrumentation_mode", "fpsan_homomorphic_casts"):  # the second is new in 3.9
        if hasattr(triton.knobs.compilation, knob):
            kwargs[knob] = getattr(triton.knobs.compilation, knob)
    try:
        bound = bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(str(error).replace("dynamic_func", kernel.__name__)) from None
    options, *signature = kernel._pack_args(backend, kwargs, *bound)
    source = kernel.ASTSource(kernel, *signature)
    plain_hash = source.hash

    def fuller_hash() -> str:
        # Triton's cache ignores which file a kernel is in, so it could return code whose line
        # numbers belong to a notebook cell that is gone. It also reads each global only once.
        key = plain_hash(), list(_as_defined_now(kernel, set()))
        return hashlib.sha256(repr(key).encode()).hexdigest()

    source.hash = fuller_hash
    return source, options


def _as_defined_now(kernel: JITFunction, seen: set[Any]) -> Iterator[tuple]:
    """The file, source and global constants of a kernel, and of each helper that it names."""
    seen.add(kernel.fn)
    code, scope = kernel.fn.__code__, kernel.get_capture_scope()
    yield code.co_filename, code.co_firstlineno, kernel.raw_src
    for name in (*code.co_names, *code.co_freevars):
        value = scope.get(name)
        if isinstance(value, tl.constexpr):
            yield name, value
        elif isinstance(value, JITFunction) and value.fn not in seen:
            yield from _as_defined_now(value, seen)


_run_autotuned = Autotuner.run


def run_without_searching(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
    """Takes the config that a GPU has already chosen for these arguments, or else the first."""
    tuner = copy.copy(tuner)  # so that its choices are not remembered
    tuner.cache = {} if INTERPRETING else dict(tuner.cache)
    tuner.cache_results = False
    tuner._bench = lambda *args, **kwargs: [0.0]
    tuner.pre_hook = lambda *args, **kwargs: None  # it would zero the caller's tensors
    _run_autotuned(tuner, *args, **kwargs)


# The interpreter swaps the functions in these for its own, and does not put all of them back.
LANGUAGE = (
    *(tl, tl.core, tl.math),
    *(tl.tensor, tl.dtype, tl.constexpr, tl.condition, tl.core.tensor_descriptor_base),
)
_LANGUAGE_BEFORE_ANY_LAUNCH = [(namespace, dict(vars(namespace))) for namespace in LANGUAGE]


@contextlib.contextmanager
def _interpreter_set_aside() -> Iterator[None]:
    """Within this, Triton and every kernel look as they would with the interpreter off."""
    from triton.runtime.interpreter import InterpretedFunction

    # Made afresh each time, so that they see a helper that has been defined again.
    @functools.cache
    def twin(kernel: InterpretedFunction) -> JITFunction:
        own = object.__getattribute__(kernel, "__dict__")
        return JITFunction(own["fn"], **own["kwargs"])

    def ask_twin(kernel: InterpretedFunction, name: str) -> Any:
        # The compiler asks these two of every global, including those that it will not need.
        if name == "__class__":
            return JITFunction
        if name == "__module__":
            return object.__getattribute__(kernel, "fn").__module__
        return getattr(twin(kernel), name)

    with contextlib.ExitStack() as stack:

        def swap(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(patched(owner, name, value))

        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = False
        for namespace, before in _LANGUAGE_BEFORE_ANY_LAUNCH:
            for name, value in list(vars(namespace).items()):
                if name in before and value is not before[name]:
                    swap(namespace, name, before[name])
                elif name not in before and isinstance(namespace, type):
                    stack.callback(setattr, namespace, name, value)
                    delattr(namespace, name)
        if not tl.core.is_builtin(tl.core.reduce):
            raise RuntimeError(
                "Cannot compile, because the interpreter ran a kernel before kernelbook was "
                "imported. Restart Python, and import kernelbook first."
            )
        for name in list(vars(tl.tensor)):  # such as x.sum()
            if isinstance(function := vars(tl).get(name), InterpretedFunction | JITFunction):
                swap(tl.tensor, name, function)
        swap(InterpretedFunction, "__repr__", lambda kernel: repr(twin(kernel)))
        swap(InterpretedFunction, "__getattribute__", ask_twin)
        yield


@contextlib.contextmanager
def noting_functions() -> Iterator[dict[str, Callable[..., Any]]]:
    """Collects the Python functions that the compiler reads, by the `src` that its errors quote."""
    functions: dict[str, Callable[..., Any]] = {}
    parse = JITFunction.parse

    def note_and_parse(kernel: JITFunction) -> Any:
        functions[kernel.src] = kernel.fn
        return parse(kernel)

    with patched(JITFunction, "parse", note_and_parse):
        yield functions


def constants_of(compiled: Any) -> dict[str, Any]:
    """The arguments that were built into a compiled kernel, apart from those inside tuples."""
    names = compiled.src.fn.arg_names
    return {names[path[0]]: v for path, v in compiled.src.constants.items() if len(path) == 1}


def cuobjdump_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path


def nvdisasm_path() -> str:
    return triton.knobs.nvidia.nvdisasm.path
