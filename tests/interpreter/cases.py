"""Small kernels over `tl`'s operations and dtypes, to be run both on a GPU and interpreted."""

import itertools
import random

from tests.interpreter.harness import Case
from tests.interpreter.language_cases import language_cases

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("fp16", "bf16", "fp32", "fp64")
FP8 = ("fp8e4nv", "fp8e5")
NUMBERS = ("int1", *INTEGERS, *FLOATS)
COMMON = ("int1", "int8", "uint8", "int32", "uint32", "int64", "fp16", "bf16", "fp32")
_TL_NAMES = {
    "fp8e4nv": "float8e4nv",
    "fp8e5": "float8e5",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}
_SQUARE = "tl.reshape(x, [8, 8])"


def _tl(dtype):
    return f"tl.{_TL_NAMES.get(dtype, dtype)}"


def _each(expressions, dtypes, *kinds, before="", **options):
    for expression, dtype in itertools.product(expressions, dtypes):
        inputs = tuple(f"{dtype} {kind}" for kind in kinds)
        yield Case(f"{before}r = {expression}", inputs, **options)


def _arithmetic():
    yield from _each([f"x {op} y" for op in ("+", "-", "*", "<", ">=")], NUMBERS, "edge", "edge")
    yield from _each([f"x {op} y" for op in ("==", "!=", "<=", ">")], COMMON, "edge", "edge")
    yield from _each(["x / y", "x // y", "x % y"], ("int1", *INTEGERS), "edge", "nonzero")
    yield from _each(["x // y", "x % y"], ("int32", "uint32", "int64"), "edge", "edge")
    for kind in ("edge", "plain"):
        yield from _each(["x / y", "x % y"], FLOATS, kind, kind)
    yield from _each(["x & y", "x | y", "x ^ y"], ("int1", "int8", "uint32"), "edge", "edge")
    yield from _each(["x << y", "x >> y"], INTEGERS, "edge", "positive")
    yield from _each(["x << y", "x >> y"], ("int32", "uint32", "int64"), "edge", "plain")
    yield from _each(["-x", "tl.abs(x)"], NUMBERS + FP8, "wide")
    yield from _each(["~x"], ("int1", *INTEGERS), "wide")
    yield from _each(["tl.umulhi(x, y)"], ("int32", "uint32", "int64", "uint64"), "edge", "edge")
    yield from _each(["tl.cdiv(x, y)"], ("int32", "uint8", "int64"), "plain", "nonzero")
    yield from _each(["x + y", "x * y", "x < y", "tl.maximum(x, y)"], FP8, "plain", "plain")
    extremes = ["tl.minimum(x, y)", "tl.maximum(x, y)", "tl.where(x < y, x, y)", "min(x, y)"]
    yield from _each(extremes, NUMBERS, "edge", "edge")
    keep_nan = "propagate_nan=tl.PropagateNan.ALL"
    with_nan = [f"tl.minimum(x, y, {keep_nan})", f"tl.maximum(x, y, {keep_nan})"]
    with_nan += ["tl.clamp(x, -1.0, 2.0)", f"tl.clamp(x, -1.0, 2.0, {keep_nan})"]
    with_nan += ["tl.clamp(x, -2.0, 2.0)", "tl.clamp(x, y, 9.0)", "tl.maximum(x, 0.0)"]
    yield from _each([*with_nan, "tl.where(x, 1, 2)", "x != x"], FLOATS, "edge", "edge")
    for kind in ("edge", "plain"):
        yield from _each(["tl.fma(x, y, z)", "tl.fma(x, y, -(x * y))"], FLOATS, kind, kind, kind)
    for fuse in (False, True):
        yield from _each(["x * y + z"], FLOATS, "plain", "plain", "plain", fuse=fuse)
    yield Case("r = tl.fma(1 + 2**-13, 1 - 2**-13, -1.0)")
    yield Case("r = tl.fma(a, b, -1.0)", scalars=(1 + 2**-13, 1 - 2**-13))
    yield Case("r = tl.fma(a, b, 2.0**-60)", scalars=(1 + 2**-12, 1 + 2**-12))
    truths = ["(x > 0) + (x > 10)", "(x > 0) - (x > 10)", "(x > 0) * (x > 10)", "-(x > 0)"]
    truths += ["(x > 0) + 1", "(x > 0) * 2.5", "(x > 0) < (x > 10)", "~(x > 0)", "(x > 0) + True"]
    truths += ["(x > 0).to(tl.int8, bitcast=False) + (x > 10)", "tl.sum(x > 0)", "(x > 0) << 3"]
    truths += ["tl.where(x > 0, x > 10, x < -10)", "(x > 0) == (x > 10)", "(x > 0) >> (x > 99)"]
    yield from _each(truths, ("int32", "bf16"), "plain")


def _promotion():
    for left, right in itertools.permutations(COMMON, 2):
        yield Case("r = x + y", (f"{left} edge", f"{right} plain"))
    for left, right in itertools.combinations(COMMON[1:], 2):
        yield Case("r = x < y", (f"{left} edge", f"{right} edge"))
        yield Case("r = tl.where(i % 2 == 0, x, y)", (f"{left} plain", f"{right} plain"))
    for left, right in itertools.permutations(("int8", "uint8", "int32", "uint32", "int64"), 2):
        yield Case("r = x >> (y & 7)", (f"{left} edge", f"{right} positive"))
    constants = ["x + 1", "x * 0.1", "3 - x", "x / 3", "x % 3", "x > 0.1", "x + 2**31", "x * -3"]
    constants += ["tl.where(i < 9, x, 0.1)", "tl.maximum(x, 1)", "x * 1e-40", "x == 300"]
    yield from _each(constants, (*COMMON, "fp64"), "plain")
    yield from _each(["x // -3", "-7 // (x | 1)", "1 << (x & 7)", "x & 0xFF"], COMMON[1:6], "plain")
    fills = ["tl.full([4], 0.1, x.dtype)", "tl.full([4], -3, x.dtype)", "tl.zeros_like(x)"]
    yield from _each(fills, NUMBERS + FP8, "plain")


def _casts():
    for source, target in itertools.permutations(NUMBERS + FP8, 2):
        yield Case(f"r = x.to({_tl(target)})", (f"{source} wide",))
    for source, target in itertools.product(FLOATS, INTEGERS):
        yield Case(f"r = x.to({_tl(target)})", (f"{source} positive",))
    for source, target in itertools.combinations(("fp64", "fp32", "bf16", "fp16", *FP8), 2):
        for mode in ("rtz", "rtne"):
            rounding = f"fp_downcast_rounding={mode!r}"
            yield Case(f"r = x.to({_tl(target)}, {rounding})", (f"{source} wide",))
    same_size = [("int8", "uint8", *FP8), ("int16", "uint16", "fp16", "bf16")]
    for group in (*same_size, ("int32", "uint32", "fp32"), ("int64", "uint64", "fp64")):
        for source, target in itertools.permutations(group, 2):
            yield Case(f"r = x.to({_tl(target)}, bitcast=True)", (f"{source} plain",))
    for target in ("fp16", "bf16", *FP8, "int1", "int32"):
        yield Case(f"r = tl.load(x_ptr + 14).to({_tl(target)})", ("fp32 wide",))
        yield Case("tl.store(x_ptr + i, y)\nr = 0", (f"{target} small", "fp32 plain"))


def _math():
    names = "exp exp2 log log2 sin cos sqrt sqrt_rn rsqrt erf floor ceil sigmoid"
    functions = [f"tl.{name}(x)" for name in names.split()]
    functions += ["tl.div_rn(x, y)", "tl.fdiv(x, y)", "tl.softmax(x)"]
    for kind in ("edge", "positive"):
        yield from _each(functions, ("fp32", "fp64"), kind, kind)
    yield from _each(functions, ("fp16",), "positive", "positive")
    names = "tanh log1p expm1 rint trunc asinh atan floor exp round isnan isinf signbit llrint"
    functions = [f"libdevice.{name}(x)" for name in names.split()]
    functions += [f"libdevice.{name}(x, y)" for name in ("pow", "atan2", "fmod", "copysign")]
    yield from _each([*functions, "libdevice.pow(x, 2)"], ("fp32", "fp64"), "edge", "edge")
    yield from _each(["libdevice.rint(x)", "libdevice.round(x)"], ("fp32",), "wide")
    draws = ["tl.rand(a, i)", "tl.randint(a, i)", "tl.randn(a, i)", "tl.rand4x(a, i)[3]"]
    draws += ["tl.randint(a, i.to(tl.int64) + 2**33)", "tl.rand(a, 5)", "tl.randint(a, -i)"]
    for seed in (0, 1, 42, -5, 2**31 + 3, 2**40 + 1):
        yield from _each(draws, ("int32",), "plain", scalars=(seed,))


_COMBINE = """
@triton.jit
def add(p, q):
    return p + q

@triton.jit
def larger(p, q):
    return tl.maximum(p, q)

@triton.jit
def either(p, q):
    return p | q

@triton.jit
def affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift
"""


def _reductions():
    names = ("sum", "max", "min", "argmax", "argmin", "cumsum")
    yield from _each([f"tl.{name}({_SQUARE}, 1)" for name in names], NUMBERS, "holes")
    yield from _each([f"tl.{name}({_SQUARE}, 0)" for name in names], NUMBERS[1:], "edge")
    yield from _each(["tl.sum(x)", "tl.cumsum(x)", "tl.max(x)"], NUMBERS, "plain")
    shapes = [f"tl.{name}({_SQUARE}, 1, keep_dims=True)" for name in ("sum", "max", "argmax")]
    shapes += [f"tl.max({_SQUARE}, 1, return_indices=True)[{k}]" for k in (0, 1)]
    shapes += [f"tl.argmin({_SQUARE}, 0)", f"tl.argmax({_SQUARE}, -1)", f"tl.sum({_SQUARE})"]
    shapes += [f"tl.argmax({_SQUARE}, 1, tie_break_left=False)", f"{_SQUARE}.min()"]
    shapes += [f"tl.cumsum({_SQUARE}, 1, reverse=True)", f"tl.cumprod({_SQUARE}, 1)"]
    shapes += ["tl.sum(x, dtype=tl.float32)", "tl.cumsum(x, dtype=tl.float32)"]
    shapes += ["tl.cumsum(x, reverse=True)", f"tl.cumsum({_SQUARE}, -1)"]
    yield from _each(shapes, ("int8", "int32", "fp16", "bf16", "fp32"), "small")
    yield from _each([f"tl.max({_SQUARE}, 1, return_indices=True)[0]"], FLOATS, "holes")
    yield from _each(["tl.argmax(x * float('nan'), 0)", "tl.argmin(x / 0, 0)"], FLOATS, "small")
    yield from _each(["tl.xor_sum(x)", "tl.reduce_or(x, 0)"], COMMON[:6], "edge")
    custom = [f"tl.reduce({_SQUARE}, 1, {name})" for name in ("add", "larger")]
    custom += [f"tl.associative_scan({_SQUARE}, 1, {name})" for name in ("add", "larger")]
    custom += ["tl.reduce(x, None, add)", "tl.reduce(x > 2, 0, either)"]
    yield from _each(custom, COMMON, "small", helpers=_COMBINE)
    scans = [f"tl.associative_scan((x, y), 0, affine, reverse={r})[1]" for r in (False, True)]
    yield from _each(scans, ("int32", "uint32", "int64"), "small", "small", helpers=_COMBINE)


def _rearranging():
    some = ("int8", "uint32", "int64", "fp16", "bf16", "fp32")
    orders = [f"tl.sort({_SQUARE})", "tl.sort(x, descending=True)", "tl.topk(x, 4)"]
    yield from _each([*orders, f"tl.flip({_SQUARE}, 1)"], some, "plain")
    yield from _each([f"tl.sort({_SQUARE})"], ("fp32",), "holes")
    moves = ["tl.gather(x, (i * 5) % 64, 0)", f"tl.trans({_SQUARE})", f"{_SQUARE}.T"]
    moves += ["tl.interleave(x, y)", "tl.join(x, y)", "tl.split(tl.reshape(x, [32, 2]))[1]"]
    moves += ["tl.permute(tl.reshape(x, [2, 4, 8]), 2, 0, 1)", "tl.reshape(x, [2, 4, 8]).T"]
    moves += [f"tl.gather({_SQUARE}, tl.reshape(i * 3 % 8, [8, 8]), 0)"]
    moves += [f"tl.trans({_SQUARE}).to(tl.float32)", "tl.broadcast_to(tl.load(x_ptr), [2, 2])"]
    yield from _each(moves, ("int1", "int32", "bf16", "fp8e5"), "plain", "plain")
    counts = ["tl.histogram(x & 7, 8)", "tl.histogram(x & 7, 8, mask=i < 20)", "tl.histogram(x, 2)"]
    counts += ["tl.histogram(x & 63, 32)", "tl.histogram(tl.abs(x), 4)"]
    yield from _each(counts, ("int32", "uint32", "int8", "int64"), "small")
    yield Case("r = tl.sort(tl.cat(x, y, can_reorder=True))", ("int32 plain", "int32 plain"))
    hints = ["tl.multiple_of(i * 4, 4)", "tl.max_contiguous(i, 64)", "tl.sum(x[None, :], 1).item()"]
    yield from _each([*hints, "tl.ravel(x[:, None])"], ("int32",), "plain")
    mapped = ["tl.map_elementwise(larger, x, y)"]
    yield from _each(mapped, ("int32", "bf16"), "plain", "plain", helpers=_COMBINE)
    yield Case("r = tl.swizzle2d(i // 8, i % 8, 8, 8, 3)[0]")


def _dots():
    tiles = (
        "m, k = tl.arange(0, 16), tl.arange(0, 32)\n"
        "p = tl.load(x_ptr + (m[:, None] * 5 + k[None, :]) % 64)\n"
        "q = tl.load(y_ptr + (k[:, None] * 3 + m[None, :] % 2) % 64)\n"
    )
    products = ["tl.dot(p, q)", "tl.dot(p, q, tl.dot(p, q))", "tl.dot(q.T, p.T)"]
    yield from _each(products, (*FLOATS, *FP8, "int8"), "small", "small", before=tiles)
    yield from _each(products[:1], (*FLOATS, *FP8, "int8"), "plain", "plain", before=tiles)
    yield from _each(products[:1], ("int8", "fp16", "fp32"), "edge", "edge", before=tiles)
    precisions = [f"tl.dot(p, q, input_precision={p!r})" for p in ("ieee", "tf32", "tf32x3")]
    yield from _each(precisions, ("fp32",), "plain", "plain", before=tiles)
    yield from _each(precisions[1:], ("fp32",), "plain", "small", before=tiles)
    narrow = ["tl.dot(p, q, out_dtype=tl.float16)"]
    yield from _each(narrow, ("fp16", "fp8e5"), "small", "small", before=tiles)
    yield Case(tiles + "r = tl.dot(p, q)", ("fp8e4nv small", "fp8e5 small"))


def _memory():
    others = [f"tl.load(x_ptr + i, mask=i < 9, other={v})" for v in ("-1", "2.7", "float('-inf')")]
    yield from _each(others, (*COMMON, "fp64", *FP8), "plain")
    loads = ["tl.load(x_ptr + i, mask=i < 9)", "tl.load(x_ptr + 3, mask=a > 9, other=1)"]
    loads += ["tl.load(x_ptr + i, mask=(a > 2) & (i < 9), other=y)", "tl.load(x_ptr + 63 - i)"]
    loads += ["tl.load(x_ptr + 63 + (-i).to(tl.int8))", "tl.load(x_ptr + (i > 9))"]
    loads += ["tl.load(x_ptr + i.to(tl.uint8))", "tl.load(x_ptr + 63 - i.to(tl.uint32))"]
    loads += ["tl.load(x_ptr.to(tl.pointer_type(tl.uint8)) + i)"]
    loads += ["tl.load(x_ptr.to(tl.int64).to(x_ptr.dtype) + i)", "x_ptr + i == x_ptr + 3"]
    loads += ["tl.load(tl.where(i < 9, x_ptr, y_ptr) + i)"]
    yield from _each(loads, ("int32", "bf16"), "plain", "plain")
    atomics = [f"tl.atomic_{op}(x_ptr + i, y, mask=i < 64)" for op in ("add", "max", "min", "xchg")]
    wide = ("int32", "uint32", "int64", "uint64")
    yield from _each(atomics, (*wide, *FLOATS, "int16"), "plain", "plain")
    yield from _each(atomics, (*wide, *FLOATS), "edge", "edge")
    bitwise = [f"tl.atomic_{op}(x_ptr + i, y)" for op in ("and", "or", "xor")]
    yield from _each(bitwise, wide, "edge", "edge")
    swaps = ["tl.atomic_cas(x_ptr + i, y, z)"]
    yield from _each(swaps, (*wide, *FLOATS, "int16"), "small", "small", "plain")
    for update in (
        "tl.atomic_add(x_ptr + i % 4, y)",
        "tl.atomic_add(x_ptr + i, y, mask=i % 3 == 0)",
        "tl.atomic_add(x_ptr + 1, 3)",
        "tl.atomic_max(x_ptr + i % 4, y, mask=i > 9)",
    ):
        yield from _each(["0"], ("int32", *FLOATS), "small", "small", before=update + "\n")


def _descriptors():
    def described(padding):
        return f"d = tl.make_tensor_descriptor(x_ptr, [3, 12], [16, 1], [4, 16], {padding!r})\n"

    for padding, dtypes in (("zero", ("int8", "bf16", "fp32")), ("nan", FLOATS[:3])):
        loads = ["d.load([0, 0])", "d.load([-1, 0])"]
        yield from _each(loads, dtypes, "plain", before=described(padding))
    # A GPU writes whole 16-byte pieces of a row, so these rows end on one.
    rows = "d = tl.make_tensor_descriptor(x_ptr, [3, 16], [16, 1], [4, 16])\n"
    for update in ("store", "atomic_add", "atomic_max", "atomic_min", "atomic_xor"):
        before = f"{rows}d.{update}([1, 0], tl.reshape(y, [4, 16]))\n"
        yield from _each(["0"], ("int32", "uint32", *FLOATS[:3]), "plain", "plain", before=before)


def _expression(rng, depth, leaves, forms):
    if depth == 0:
        return leaves[rng.getrandbits(16) % len(leaves)]
    form = forms[rng.getrandbits(16) % len(forms)]
    return form.format(*(_expression(rng, depth - 1, leaves, forms) for _ in range(3)))


def _composed():
    """Seeded expressions, of operations whose every result is defined and exact."""
    shared = ["({} + {})", "({} - {})", "({} * {})", "({} + 3)", "tl.where({} < {}, {}, z)"]
    shared += ["tl.maximum({}, {})", "tl.minimum({}, {})", "({} * ({} > 1))"]
    integral = [*shared, "({} ^ {})", "({} >> 2)", "({} << 3)", "({} // 3)", "({} % 5)", "(~{})"]
    integral += [f"{{}}.to({_tl(dtype)})" for dtype in ("int8", "uint16", "int32", "int64")]
    real = [*shared, "({} * 0.3)", "tl.abs({})", "(-{})"]
    real += [f"{{}}.to({_tl(dtype)})" for dtype in FLOATS[:3]]
    rng = random.Random(0)
    for dtypes, kind, forms in ((INTEGERS, "edge", integral), (FLOATS, "plain", real)):
        for _ in range(60):
            inputs = tuple(f"{dtypes[rng.getrandbits(16) % len(dtypes)]} {kind}" for _ in "xyz")
            yield Case(f"r = {_expression(rng, 3, 'xyzi', forms)}", inputs)


_GROUPS = (
    _arithmetic,
    _promotion,
    _casts,
    _math,
    _reductions,
    _rearranging,
    _dots,
    _memory,
    _descriptors,
    _composed,
    language_cases,
)
GROUPS = {group.__name__.lstrip("_"): list(dict.fromkeys(group())) for group in _GROUPS}
CASES = list(dict.fromkeys(itertools.chain(*GROUPS.values())))
