"""Corrections to Python's own syntax, which the compiler reads in its own way.

The interpreter runs a kernel as Python, after one small rewrite of its syntax tree. These add more.
"""

import ast
import builtins
import functools
import itertools
import linecache
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    FunctionRewriter,
    InterpretedFunction,
    TensorHandle,
    interpreter_semantic,
)

_numbers = itertools.count()


def _rewrite_with(transformer: type[ast.NodeTransformer]) -> None:
    earlier = FunctionRewriter.ast_transformer
    FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: transformer().visit(earlier.visit(tree))
    )
    InterpretedFunction.rewritten_fn.clear()


def _call(function: Callable[..., Any], *args: ast.expr) -> ast.Call:
    """A rewritten kernel can see all of the interpreter's globals, so `function` joins those."""
    name = f"_kernelbook{function.__name__}"
    setattr(interpreter, name, function)
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _named(value: ast.expr) -> tuple[ast.NamedExpr, ast.Name]:
    """`(t := value)` and `t`, for a value that is needed twice."""
    name = f"_operand_{next(_numbers)}"
    return ast.NamedExpr(ast.Name(name, ast.Store()), value), ast.Name(name, ast.Load())


def _during_launches(patch: Callable[[Any], None]) -> None:
    """`patch` is given a scope, whose `set_attr` lasts until the launch ends."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_more(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        patch(scope)

    interpreter._patch_lang_tensor = patch_more


def _count(
    arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any
) -> Iterator[tl.tensor]:
    """Takes the arguments of `range` or `tl.range`."""
    bounds = *((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step
    tensors = [interpreter_semantic.to_tensor(bound) for bound in bounds]
    if not all(x.dtype.is_int() and x.numel.value == 1 for x in tensors):
        types = ", ".join(str(x.type) for x in tensors)
        raise TypeError(f"A loop's bounds and step must be single integers, got {types}")
    counts = range(*tensors)
    if counts.step < 0 and isinstance(bounds[2], tl.tensor):
        raise ValueError("A loop's step may be negative only if it is a constant")
    dtype = functools.reduce(interpreter_semantic.integer_promote_impl, (x.dtype for x in tensors))
    held_as = interpreter._get_np_dtype(dtype)
    return (tl.tensor(TensorHandle(np.array([n], held_as), dtype), dtype) for n in counts)


class _LoopCounters(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        loop = node.iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func).split(".")[-1] == "range":
            node.iter = _call(_count, *loop.args)
            node.iter.keywords = loop.keywords
        return node


def count_loops_with_scalars() -> None:
    """A counter is Python's int, which rounds `//` down, never overflows, and has no `.to`."""
    _rewrite_with(_LoopCounters)


def _settles(value: Any, outcome: bool) -> bool:
    """Only a constant can cut `and` or `or` short."""
    return not isinstance(value, tl.tensor) and bool(value) == outcome


def _join(left: Any, right: Any, is_or: bool) -> Any:
    if not isinstance(left, tl.tensor) or _settles(right, is_or):
        return right
    if not isinstance(right, tl.tensor):
        return left
    return left.logical_or(right) if is_or else left.logical_and(right)


def _negate(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _lane_by_lane(function: Any) -> Any:
    if function is not builtins.min and function is not builtins.max:
        return function

    def call(*args: Any) -> Any:
        if not any(isinstance(x, tl.tensor) for x in args):
            return function(*args)
        pairwise = tl.core.minimum if function is builtins.min else tl.core.maximum
        return functools.reduce(functools.partial(pairwise, _semantic=interpreter_semantic), args)

    return call


class _Logic(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`a and b` becomes `t if _settles(t := a, False) else _join(t, b, False)`."""
        self.generic_visit(node)
        is_or, result = ast.Constant(isinstance(node.op, ast.Or)), node.values[0]
        for right in node.values[1:]:
            kept, left = _named(result)
            result = ast.IfExp(_call(_settles, kept, is_or), left, _call(_join, left, right, is_or))
        return ast.copy_location(result, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(_negate, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.func = _call(_lane_by_lane, node.func)
        return node


def apply_logic_lane_by_lane() -> None:
    """Python's `and`, `or`, `not`, `min` and `max` pick one whole operand."""
    _rewrite_with(_Logic)


def refuse_blocks_as_conditions() -> None:
    """It takes any block for true, where the compiler refuses one."""

    def patch(scope: Any) -> None:
        truth = vars(tl.tensor)["__bool__"]

        def of_one_value(x: tl.tensor) -> bool:
            asker = sys._getframe(1)
            is_tritons = asker.f_globals.get("__name__", "").startswith("triton.")
            if not is_tritons and x.numel.value > 1:
                line = linecache.getline(asker.f_code.co_filename, asker.f_lineno)
                if not line.lstrip().startswith("assert "):
                    raise TypeError(
                        "A block has no single truth value. Use tl.where for `if`, "
                        "and (a < x) & (x < b) for a < x < b."
                    )
            return truth(x)

        scope.set_attr(tl.tensor, "__bool__", of_one_value)

    _during_launches(patch)


def _as_variable(value: Any) -> Any:
    if type(value) is tl.tensor:
        return value
    if type(value) in (tuple, list):
        return type(value)(map(_as_variable, value))
    return interpreter_semantic.to_tensor(value, False)


def _as_chosen(condition: Any, value: Any) -> Any:
    return _as_variable(value) if isinstance(condition, tl.tensor) else value


class _Assignments(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        node.value = _call(_as_variable, self.visit(node.value))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        kept, node.test = _named(node.test)
        return _call(_as_chosen, kept, node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        old = ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
        new = ast.copy_location(ast.BinOp(old, node.op, node.value), node)
        return ast.copy_location(ast.Assign([node.target], _call(_as_variable, new)), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AnnAssign:
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _call(_as_variable, self.visit(node.value))
        return node


def make_every_variable_a_tensor() -> None:
    """It does so for `a = 1`, but not for `a, b = 1, 2`, `a += 1` or `1 if x > 0 else 2`."""
    _rewrite_with(_Assignments)


class _Returns(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> ast.Return:
        node.value = node.value and _call(_as_variable, node.value)
        return node


def return_constants_as_tensors() -> None:
    """Before Triton 3.8, the compiler does so."""
    _rewrite_with(_Returns)


def keep_tensors_out_of_constants() -> None:
    """`CONSTANT * x` is a constexpr with a tensor inside, which has no `.to` and no `.dtype`."""

    def unwrapping(name: str) -> Callable[..., Any]:
        method, apply = getattr(tl.constexpr, name), getattr(operator, name)
        return lambda a, b: apply(a.value, b) if type(b) is tl.tensor else method(a, b)

    names = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
    methods = {f"__{name}__": unwrapping(f"__{name}__") for name in names.split()}

    def patch(scope: Any) -> None:
        for name, method in methods.items():
            scope.set_attr(tl.constexpr, name, method)

    _during_launches(patch)


def allow_run_time_loop_bounds() -> None:
    """It calls int() on a one-element array, which NumPy 2.4 refuses."""
    _during_launches(
        lambda scope: scope.set_attr(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
    )


def read_loop_conditions() -> None:
    """`while tl.condition(...)` never ends."""
    _during_launches(
        lambda scope: scope.set_attr(tl.condition, "__bool__", lambda x: bool(x.condition))
    )


def map_lane_by_lane() -> None:
    """It has no `tl.map_elementwise`."""

    def map_elementwise(function: Any, *args: Any, pack: int = 1, **unused: Any) -> Any:
        blocks = [interpreter_semantic.to_tensor(x) for x in args]
        arrays = np.broadcast_arrays(*(x.handle.data for x in blocks))
        rows = []
        for groups in zip(*(array.reshape(-1, pack, 1) for array in arrays), strict=True):
            pairs = zip(groups, (x.dtype for x in blocks), strict=True)
            row = function(*(tl.tensor(TensorHandle(v, t), t) for group, t in pairs for v in group))
            rows.append(_as_variable(row if isinstance(row, tuple) else (row,)))
        results = []
        for first in range(0, len(rows[0]), pack):
            data = np.array([[x.handle.data for x in row[first : first + pack]] for row in rows])
            dtype, shape = rows[0][first].dtype, arrays[0].shape
            handle = TensorHandle(data.reshape(shape), dtype)
            results.append(tl.tensor(handle, tl.block_type(dtype, list(shape))))
        return results[0] if len(results) == 1 else tuple(results)

    _during_launches(lambda scope: scope.set_attr(tl, "map_elementwise", map_elementwise))


def keep_closures() -> None:
    """A kernel that is defined inside a function loses sight of that function's variables."""
    build = FunctionRewriter._compile_and_exec

    def build_inside_a_function(rewriter: Any, tree: ast.Module) -> Callable[..., Any]:
        original, names = rewriter.fn, rewriter.fn.__code__.co_freevars
        if not names:
            return build(rewriter, tree)
        outer: Any = ast.parse(f"def {original.__name__}({', '.join(names)}): pass")
        outer.body[0].body = tree.body
        enclosing = build(rewriter, outer)
        code = next(x for x in enclosing.__code__.co_consts if isinstance(x, CodeType))
        cells = dict(zip(names, original.__closure__, strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
        function.__annotations__ = original.__annotations__
        return function

    FunctionRewriter._compile_and_exec = build_inside_a_function
