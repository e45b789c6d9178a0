"""Kernels that lean on Python's own syntax, which the compiler reads in its own way."""

from tests.interpreter.harness import Case

_HELPERS = """
THREE = tl.constexpr(-3)

@triton.jit
def minus_three():
    return -3

@triton.jit
def pair():
    return -3, 0.1

@triton.jit
def halve(n):
    return n // 2

@triton.jit
def halve_constant(n: tl.constexpr):
    return n // 2
"""


def _loops():
    uses = ["k // 2", "k % 2", "k.to(tl.int64)", "k / 2", "k * 2**30", "k", "k >> 1", "k > -9"]
    uses += ["x + k", "x * (k * 0.1)", "tl.cdiv(k, 2)", "min(k, 2)", "tl.where(i < 2, x, k)"]
    for loop in ("range(-3, -2)", "tl.range(a, b)", "tl.static_range(-3, -2)", "range(a, -4, -1)"):
        for use in uses:
            # The dtype of a value that leaves a loop is fixed before it, so this stores inside.
            body = f"for k in {loop}:\n    v = {use}\n    _keep(v, out_ptr, type_ptr)\n"
            yield Case(body + "if a < 0:\n    return\nr = 0", ("fp16 plain",), (-3, -2))
    for loop, scalars in (
        ("range(a, b)", (2**33, 2**33 + 3)),
        ("range(a, b)", (2**31, 2**31 + 3)),
        ("range(a, b)", (5, 2)),
        ("range(a)", (1,)),
        ("range(0, a, b)", (20, 6)),
        ("range(a, 0, -3)", (10,)),
        ("range(a, 0, b)", (10, -3)),
        ("range(tl.load(x_ptr).to(tl.uint8) % 5)", ()),
        ("range(tl.program_id(0), a, tl.num_programs(0))", (4,)),
        ("tl.range(0, a, step=2, num_stages=2)", (9,)),
    ):
        body = f"r = tl.zeros([], tl.int64)\nfor k in {loop}:\n    r += k * 2**30 + 1"
        yield Case(body, scalars=scalars)
    yield Case("r = a\nwhile r > 3:\n    r = r // 2 - 1", scalars=(100,))
    yield Case("r = 0\nfor k in range(5):\n    if k % 2 == 0 and k > 0:\n        r += k")
    yield Case("r = a\nwhile tl.condition(r > 3):\n    r -= 5", scalars=(100,))
    yield Case("r = 0.0\nfor _ in range(10):\n    r += 0.1")
    yield Case("r = 0\nfor k in range(3):\n    for j in range(k):\n        r += (j - k) // 2")


def _logic():
    for expression in (
        "(i >= 2) and (i < 5)",
        "(i < 2) or (i > 5)",
        "not (i < 2)",
        "(i > 2) and (i < 9) and (x > 0)",
        "(i < 2) or (i > 5) and not (x > 0)",
        "tl.load(x_ptr + i, mask=(i >= 2) and (i < 5), other=0)",
        "(a > 2) and (i < 5)",
        "(a > 9) and (i < 5)",
        "(i < 5) or (a > 2)",
        "(a > 2) and (b > 9)",
        "not (a > 2)",
        "not a",
        "not x",
        "a and b",
        "x and i",
        "x or i",
        "True and (i < 5)",
        "(i < 5) and True",
        "(i < 5) and False",
        "(i < 5) or False",
        "2 < i < 5",
        "x if a > 2 else i",
        "-3 // 2 + (-3 if a > 2 else 5) // 2",
        "x if i < 5 else i",
        "max(x, 0)",
        "max(x, i, 9)",
        "min(a, 2.5)",
        "max(a, 9) // -2",
        "max(3, 9) // -2",
        "min(a, b).to(tl.int64)",
        "max(x.to(tl.float32) / 0, 1.0)",
        "abs(x)",
        "x ** 2",
        "int(a)",
        "float(a)",
    ):
        yield Case(f"r = {expression}")
    yield Case("r = x\nif i < 5:\n    r = i")
    yield Case("r = x\nif a:\n    r = i", scalars=(0,))
    yield Case("r = x\nif a:\n    r = i", scalars=(0.5,))
    yield Case("r = x\nif tl.sum(x) > 0 or a > 2:\n    r = i")
    yield Case("r = (a > 9) and (tl.atomic_add(x_ptr, 1) > 0)")


def _constants():
    for body in (
        "r = -3 // 2",
        "r = -3 % 2",
        "k = -3\nr = k // 2",
        "k: tl.constexpr = -3\nr = k // 2",
        "k: tl.int32 = -3\nr = k // 2",
        "k, j = -3, 2\nr = k // j",
        "t = (-3, 2)\nr = t[0] // t[1]",
        "k = THREE\nr = k // 2",
        "r = THREE // 2",
        "r = THREE % 2",
        "r = x * THREE",
        "r = THREE * x",
        "r = THREE < x",
        "r = minus_three() // 2",
        "r = x * pair()[1]",
        "k, j = pair()\nr = k // 2",
        "r = halve(-3)",
        "r = halve_constant(-3)",
        "r = halve(a - 10)",
        "k = 0.1\nr = x * k",
        "k: tl.constexpr = 0.1\nr = x * k",
        "k = 2**31\nr = k + k",
        "k = 2**31 - 1\nr = k.to(tl.int64) + 1",
        "k = 1e300\nr = k",
        "k = True\nr = k + k",
        "k = x.shape[0]\nr = -k // 5",
        "r = -x.shape[0] // 5",
        "r = x\nr += 1\nr *= 0.1",
        "r = tl.cdiv(-7, 2)",
        "r = tl.cast(3, tl.float16) / 7",
        "r = tl.program_id(0) - 1 >> 1",
    ):
        yield Case(body, ("fp16 plain",), helpers=_HELPERS)


def _arguments():
    integers = (0, 1, -3, 16, 2**31 - 1, 2**31, 2**32, -(2**31) - 1, 2**63)
    for a in (*integers, True, False, 0.1, 1e300):
        for use in ("a", "a + a", "x * a", "(a - 4) // 2", "a.to(tl.int64)", "a > -1"):
            yield Case(f"r = {use}", ("fp16 plain",), (a,))
    for annotation, a in (
        *((name, 1) for name in ("tl.int64", "tl.int32", "tl.constexpr", "int")),
        *((name, 100) for name in ("tl.int64", "tl.uint32", "tl.int8", "tl.uint64", "'i64'")),
        *((name, 0.1) for name in ("tl.float64", "tl.float32", "tl.float16", "tl.bfloat16")),
        ("float", 0.1),
        ("tl.constexpr", 0.1),
        ("tl.int1", True),
    ):
        for use in ("a + a", "x * a"):
            yield Case(f"r = {use}", ("fp16 plain",), (a,), f"a: {annotation}, b")
    yield Case("r = a[0] // a[1]", scalars=((-3, 2),))
    yield Case("r = x * a[0]", ("fp16 plain",), ((0.1, 2),))
    yield Case("r = 3 if a is None else 4", scalars=(None,))


def language_cases():
    for group in (_loops, _logic, _constants, _arguments):
        yield from group()
