"""The warp-specialised kernel for Hopper, in Gluon, whose tiles come in many heights.

`wgmma` multiplies 64 rows by any multiple of 8 columns. So that the freedom falls on M, the number
of tokens, each tile is worked out transposed, as `b.T @ a.T`, and turned back as it is stored.
A tensor's sides must be powers of two, so a tile of 192 rows is a top of 128 and a bottom of 64.

One warp loads. Two warpgroups multiply, each for 64 of the tile's 128 columns.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernelbook.ops._tiles import tile_in_bands
from kernelbook.ops.matmul._epilogue import finish
from kernelbook.ops.matmul._plan import Plan
from kernelbook.ops.matmul._tma import as_stored
from kernelbook.runtime import async_load, async_store, ceil_div, gpu_of

_CHUNK = 32  # rows of the output that are stored at a time


@gluon.jit
def _corner(index, M, N, BLOCK_M: gl.constexpr, HEIGHT: gl.constexpr):
    """Where piece number `index` starts, if every tile were cut into pieces of this height."""
    CUTS: gl.constexpr = BLOCK_M // HEIGHT
    # The tiles are transposed, and so is their order: each band is 8 columns.
    across, down = tile_in_bands(index // CUTS, gl.cdiv(N, 128), gl.cdiv(M, BLOCK_M), 8)
    return down * BLOCK_M + index % CUTS * HEIGHT, across * 128


@gluon.jit
def _stage(step, STAGES: gl.constexpr):
    """Which buffers of the ring a step uses, and the phase of their barriers."""
    step = step.to(gl.uint32)  # dividing a signed number takes more instructions
    return (step % STAGES).to(gl.int32), (step // STAGES % 2).to(gl.int32)


@gluon.jit
def _first_rows(buffer, ROWS: gl.constexpr, TRANSPOSED: gl.constexpr):
    if buffer.shape[1 if TRANSPOSED else 0] > ROWS:
        return buffer.slice(0, ROWS, dim=1 if TRANSPOSED else 0)
    else:
        return buffer


@gluon.jit
def _fetch(desc, start, k, full, buffer, K_FIRST: gl.constexpr):
    if K_FIRST:
        async_load(desc, [k, start], full, buffer)
    else:
        async_load(desc, [start, k], full, buffer)


@gluon.jit
def _load_tiles(
    Top, Bottom, B, ring, step, first, stop, sizes, A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr, BLOCK_M: gl.constexpr, TOP: gl.constexpr, BOTTOM: gl.constexpr,
):  # fmt: skip
    tops, bottoms, b_tiles, full, empty = ring
    M, N, K = sizes
    for index in range(first + gl.program_id(0), stop, gl.num_programs(0)):
        row, col = _corner(index, M, N, BLOCK_M, TOP + BOTTOM)
        for k in range(0, K, 64):
            i, phase = _stage(step, full.shape[0])
            mbarrier.wait(empty.index(i), phase ^ 1)  # on the first lap, this passes at once
            mbarrier.expect(full.index(i), (TOP + BOTTOM + 128) * 64 * 2)
            top = _first_rows(tops.index(i), TOP, A_TRANSPOSED)
            _fetch(Top, row, k, full.index(i), top, A_TRANSPOSED)
            if BOTTOM:
                _fetch(Bottom, row + TOP, k, full.index(i), bottoms.index(i), A_TRANSPOSED)
            for half in gl.static_range(2):
                buffer = b_tiles.index(2 * i + half)
                _fetch(B, col + 64 * half, k, full.index(i), buffer, not B_TRANSPOSED)
            step += 1
    return step


@gluon.jit
def _store(
    Out, bias_ptr, staging, block, row, col, N, ACTIVATION: gl.constexpr, CHUNK: gl.constexpr
):
    """Finishes a transposed block, a few rows at a time. `CHUNK` counts those stored before it."""
    BUFFERS: gl.constexpr = staging.shape[0]
    ROWS: gl.constexpr = staging.shape[1]
    if block.shape[1] > ROWS:
        HALF: gl.constexpr = block.shape[1] // 2
        upper, lower = gl.split(block.reshape([64, 2, HALF]).permute([0, 2, 1]))
        _store(Out, bias_ptr, staging, upper, row, col, N, ACTIVATION, CHUNK)
        _store(Out, bias_ptr, staging, lower, row, col, N, ACTIVATION, CHUNK + HALF // ROWS)
    else:
        cols = col + gl.arange(0, 64, gl.SliceLayout(1, block.type.layout))[:, None]
        block = finish(block, bias_ptr, cols, N, ACTIVATION).to(Out.dtype)
        tma.store_wait(BUFFERS - 1 if CHUNK else 0)  # until this buffer's last chunk has left
        buffer = staging.index(CHUNK % BUFFERS)
        buffer.store(block.permute([1, 0]))
        fence_async_shared()
        async_store(Out, [row + CHUNK * ROWS, col], buffer)


@gluon.jit
def _zeros(ROWS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    return gl.zeros([64, ROWS], gl.float32, layout)


@gluon.jit
def _add_product(total, b, a, k, A_TRANSPOSED: gl.constexpr):
    """Starts to add `b @ a.T`. The first step ignores `total`, so that needs no clearing."""
    if A_TRANSPOSED:
        return warpgroup_mma(b, a, total, use_acc=k > 0, is_async=True)
    else:
        return warpgroup_mma(b, a.permute([1, 0]), total, use_acc=k > 0, is_async=True)


@gluon.jit
def _multiply_tiles(
    Out, bias_ptr, staging, ring, step, first, stop, sizes, HALF: gl.constexpr,
    ACTIVATION: gl.constexpr, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr,
    BLOCK_M: gl.constexpr, TOP: gl.constexpr, BOTTOM: gl.constexpr,
):  # fmt: skip
    tops, bottoms, b_tiles, full, empty = ring
    M, N, K = sizes
    STAGES: gl.constexpr = full.shape[0]
    top = _zeros(TOP)
    if BOTTOM:
        bottom = _zeros(BOTTOM)
    for index in range(first + gl.program_id(0), stop, gl.num_programs(0)):
        row, col = _corner(index, M, N, BLOCK_M, TOP + BOTTOM)
        for k in range(0, K, 64):
            i, phase = _stage(step, STAGES)
            mbarrier.wait(full.index(i), phase)
            a, b = _first_rows(tops.index(i), TOP, A_TRANSPOSED), b_tiles.index(2 * i + HALF)
            if not B_TRANSPOSED:
                b = b.permute([1, 0])
            # This step's products are left running. The wait is for those of the step before.
            if BOTTOM:
                lower = _add_product(bottom, b, bottoms.index(i), k, A_TRANSPOSED)
                upper = _add_product(top, b, a, k, A_TRANSPOSED)
                top, bottom = warpgroup_mma_wait(2, deps=[upper, lower])
            else:
                top = warpgroup_mma_wait(1, deps=[_add_product(top, b, a, k, A_TRANSPOSED)])
            mbarrier.arrive(empty.index(_stage(step - 1, STAGES)[0]), pred=k > 0)
            step += 1
        if BOTTOM:
            top, bottom = warpgroup_mma_wait(0, deps=[top, bottom])
        else:
            top = warpgroup_mma_wait(0, deps=[top])
        mbarrier.arrive(empty.index(_stage(step - 1, STAGES)[0]))

        col += 64 * HALF
        _store(Out, bias_ptr, staging, top, row, col, N, ACTIVATION, 0)
        if BOTTOM:
            _store(Out, bias_ptr, staging, bottom, row, col, N, ACTIVATION, TOP // staging.shape[1])
    return step


@gluon.jit
def _producer(
    Top, Bottom, Piece, B, ring, n_whole, n_tiles, sizes, A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr, TOP: gl.constexpr, BOTTOM: gl.constexpr, PIECE: gl.constexpr,
):  # fmt: skip
    step = _load_tiles(
        Top, Bottom, B, ring, gl.to_tensor(0), 0, n_whole, sizes, A_TRANSPOSED, B_TRANSPOSED,
        TOP + BOTTOM, TOP, BOTTOM,
    )  # fmt: skip
    if PIECE:
        _load_tiles(
            Piece, None, B, ring, step, n_whole * (TOP // PIECE), n_tiles * (TOP // PIECE), sizes,
            A_TRANSPOSED, B_TRANSPOSED, TOP, PIECE, 0,
        )  # fmt: skip


@gluon.jit
def _consumer(
    Out, bias_ptr, staging, ring, n_whole, n_tiles, sizes, HALF: gl.constexpr,
    ACTIVATION: gl.constexpr, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr,
    TOP: gl.constexpr, BOTTOM: gl.constexpr, PIECE: gl.constexpr,
):  # fmt: skip
    step = _multiply_tiles(
        Out, bias_ptr, staging, ring, gl.to_tensor(0), 0, n_whole, sizes, HALF, ACTIVATION,
        A_TRANSPOSED, B_TRANSPOSED, TOP + BOTTOM, TOP, BOTTOM,
    )  # fmt: skip
    if PIECE:  # the tiles of the last wave would leave most SMs idle, so they go in pieces
        _multiply_tiles(
            Out, bias_ptr, staging, ring, step, n_whole * (TOP // PIECE), n_tiles * (TOP // PIECE),
            sizes, HALF, ACTIVATION, A_TRANSPOSED, B_TRANSPOSED, TOP, PIECE, 0,
        )  # fmt: skip
    tma.store_wait(0)


@gluon.jit
def _new_buffers(desc, COUNT: gl.constexpr):
    shape: gl.constexpr = [COUNT, desc.block_type.shape[0], desc.block_type.shape[1]]
    return gl.allocate_shared_memory(desc.dtype, shape, desc.layout)


@gluon.jit(do_not_specialize=["n_whole", "n_tiles", "M", "N", "K"])
def _specialised_tiles_kernel(
    Top, Bottom, Piece, B, Out, bias_ptr, n_whole, n_tiles, M, N, K,
    ACTIVATION: gl.constexpr, A_TRANSPOSED: gl.constexpr, B_TRANSPOSED: gl.constexpr,
    TOP: gl.constexpr, BOTTOM: gl.constexpr, PIECE: gl.constexpr,
    STAGES: gl.constexpr, OUT_BUFFERS: gl.constexpr,
):  # fmt: skip
    tops = _new_buffers(Top, STAGES)
    bottoms = _new_buffers(Bottom, STAGES) if BOTTOM else tops
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=2)  # one for each consumer
    ring, sizes = (tops, bottoms, _new_buffers(B, 2 * STAGES), full, empty), (M, N, K)
    left, right = _new_buffers(Out, OUT_BUFFERS), _new_buffers(Out, OUT_BUFFERS)
    gl.warp_specialize(
        [
            (_consumer, (Out, bias_ptr, left, ring, n_whole, n_tiles, sizes, 0, ACTIVATION,
                         A_TRANSPOSED, B_TRANSPOSED, TOP, BOTTOM, PIECE)),
            (_consumer, (Out, bias_ptr, right, ring, n_whole, n_tiles, sizes, 1, ACTIVATION,
                         A_TRANSPOSED, B_TRANSPOSED, TOP, BOTTOM, PIECE)),
            (_producer, (Top, Bottom, Piece, B, ring, n_whole, n_tiles, sizes,
                         A_TRANSPOSED, B_TRANSPOSED, TOP, BOTTOM, PIECE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip


def _describe(x: Tensor, rows: int, cols: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(128, 2 * cols), 16, rank=2)  # the widest swizzle that fits
    return TensorDescriptor.from_tensor(x[0], [rows, cols], layout)


def launch_specialised(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, activation: str | None, plan: Plan
) -> None:
    """Fills `out`, a batch of one, whose rows are aligned."""
    (_, m, n), k, gpu = out.shape, a.shape[2], gpu_of(a)
    (a, a_transposed), (b, b_transposed) = as_stored(a), as_stored(b)

    def rows_of_a(count: int) -> TensorDescriptor | None:
        return _describe(a, *((64, count) if a_transposed else (count, 64))) if count else None

    height, stages = plan.config["BLOCK_M"], plan.config["num_stages"]
    top = 2 ** (height.bit_length() - 1)
    bottom, piece = height - top, plan.piece_height
    n_tiles = ceil_div(m, height) * ceil_div(n, 128)
    n_whole = n_tiles - n_tiles % gpu.sm_count if piece else n_tiles
    # The output leaves through whatever shared memory the ring and the barriers do not take.
    spare_rows = (gpu.shared_memory_bytes - 1024 - stages * (height + 128) * 64 * 2) // (128 * 2)
    _specialised_tiles_kernel[(min(n_whole, gpu.sm_count),)](
        rows_of_a(top), rows_of_a(bottom), rows_of_a(piece), _describe(b, 64, 64),
        _describe(out, _CHUNK, 64), bias, n_whole, n_tiles, m, n, k,
        activation, a_transposed, b_transposed, top, bottom, piece,
        stages, min(spare_rows, height) // _CHUNK, num_warps=4, maxnreg=168,
    )  # fmt: skip
