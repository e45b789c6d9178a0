"""What the chapters use to show source, results and diagrams. Needs `kernelbook[notebook]`."""

from kernelbook.notebook._allocations import draw_registers, draw_stray_store
from kernelbook.notebook._bits import draw_bits
from kernelbook.notebook._block_table import draw_pages
from kernelbook.notebook._code import code_explorer
from kernelbook.notebook._cuda_plots import plot_occupancy, plot_roofline, plot_stalls
from kernelbook.notebook._cuda_source import show_cuda
from kernelbook.notebook._cutlass import draw_gemm_hierarchy, draw_owners, show_cutlass
from kernelbook.notebook._diagrams import draw_gpu, draw_sectors, draw_tiles, draw_traffic
from kernelbook.notebook._flex import draw_block_masks, draw_score_mod
from kernelbook.notebook._formats import format_explorer
from kernelbook.notebook._interactive import config_panel, roofline_explorer
from kernelbook.notebook._l2 import l2_explorer
from kernelbook.notebook._loops import draw_attention_loop, draw_matmul_tile
from kernelbook.notebook._markdown import literal
from kernelbook.notebook._masks import mask_explorer
from kernelbook.notebook._online_softmax import online_softmax_stepper
from kernelbook.notebook._pages import page_explorer
from kernelbook.notebook._patching import draw_lookup, draw_padding, draw_patch_sites
from kernelbook.notebook._plots import bars, curves, plot
from kernelbook.notebook._pretrained import pretrained_folder
from kernelbook.notebook._puzzles import show_hints, show_puzzle
from kernelbook.notebook._rotation import draw_rotation
from kernelbook.notebook._scoreboard import plot_scoreboard
from kernelbook.notebook._segments import draw_segments
from kernelbook.notebook._setup import setup
from kernelbook.notebook._source import show_source
from kernelbook.notebook._tensors import draw_autograd, draw_views
from kernelbook.notebook._text import caption, duration, rate, say, size, table, tflops
from kernelbook.notebook._threads import draw_first_load, draw_shuffles
from kernelbook.notebook._tilings import tiling_explorer, tiling_panel
from kernelbook.notebook._timeline import draw_timeline
from kernelbook.notebook._trace import trace_explorer
from kernelbook.notebook._transformer import draw_profile, draw_transformer
from kernelbook.notebook._waterfall import waterfall

__all__ = [
    "bars",
    "caption",
    "code_explorer",
    "config_panel",
    "curves",
    "draw_attention_loop",
    "draw_autograd",
    "draw_bits",
    "draw_block_masks",
    "draw_first_load",
    "draw_gemm_hierarchy",
    "draw_gpu",
    "draw_lookup",
    "draw_matmul_tile",
    "draw_owners",
    "draw_padding",
    "draw_pages",
    "draw_patch_sites",
    "draw_profile",
    "draw_registers",
    "draw_rotation",
    "draw_score_mod",
    "draw_sectors",
    "draw_segments",
    "draw_shuffles",
    "draw_stray_store",
    "draw_tiles",
    "draw_timeline",
    "draw_traffic",
    "draw_transformer",
    "draw_views",
    "duration",
    "format_explorer",
    "l2_explorer",
    "literal",
    "mask_explorer",
    "online_softmax_stepper",
    "page_explorer",
    "plot",
    "plot_occupancy",
    "plot_roofline",
    "plot_scoreboard",
    "plot_stalls",
    "pretrained_folder",
    "rate",
    "roofline_explorer",
    "say",
    "setup",
    "show_cuda",
    "show_cutlass",
    "show_hints",
    "show_puzzle",
    "show_source",
    "size",
    "table",
    "tflops",
    "tiling_explorer",
    "tiling_panel",
    "trace_explorer",
    "waterfall",
]
