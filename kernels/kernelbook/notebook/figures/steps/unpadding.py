"""A diagram of the tokens that a step can leave out: padding, and then those with no label."""

import itertools
from collections.abc import Sequence

from kernelbook.notebook._style import BLUE, ORANGE, show_figure
from kernelbook.notebook.figures._svg import WIDTH, box, label, line, text_width
from kernelbook.runtime import check_integer

_LEFT, _RIGHT = 8, WIDTH - 8
_HEIGHT, _PITCH = 20, 24
_NARROWEST_CELL, _STRIPE = 7, 6
_PAINTS = {"prompt": (ORANGE, 0.15), "answer": (BLUE, 0.7), "padding": (None, 0.0)}


def _block(x: float, y: float, width: float, part: str) -> str:
    """A prompt is striped, an answer solid and padding hollow, so none needs its colour."""
    stripes = "".join(f"M{x:g} {y + down:g}h{width:g}" for down in range(4, _HEIGHT, _STRIPE))
    block = box(x, y, width, _HEIGHT, *_PAINTS[part])
    return block + line(stripes, ORANGE, 1.5) if part == "prompt" else block


def _tokens(first: int, y: float, scale: float, **counts: int) -> str:
    """Parts end to end, from this place: a cell for each token if there is room, or else bars."""
    blocks = []
    for part, count in counts.items():
        x = _LEFT + first * scale
        if scale >= _NARROWEST_CELL:
            blocks += [_block(x + i * scale + 1.5, y, scale - 3, part) for i in range(count)]
        elif count:
            blocks.append(_block(x + 0.5, y, max(count * scale - 1, 0.5), part))
        first += count
    return "".join(blocks)


def _key(y: float) -> str:
    parts, x = [], float(_LEFT)
    for part in _PAINTS:
        parts += [_block(x, y, _HEIGHT, part), label(x + 26, y + _HEIGHT / 2, part, "start")]
        x += 50 + text_width(part)
    return "".join(parts)


def _checked_rows(lengths: Sequence[int], unlabelled: Sequence[int]) -> list[tuple[int, int]]:
    if not 0 < len(lengths) <= 8:
        raise ValueError(f"lengths must hold 1 to 8 lengths, got {len(lengths)}")
    if len(unlabelled) != len(lengths):
        raise ValueError(
            f"unlabelled must have a count for each of {len(lengths)} rows, got {len(unlabelled)}"
        )
    lengths = [check_integer(f"lengths[{i}]", n, 1, 2**31) for i, n in enumerate(lengths)]
    prompts = [
        check_integer(f"unlabelled[{i}]", n, 0, lengths[i]) for i, n in enumerate(unlabelled)
    ]
    return [(prompt, length - prompt) for prompt, length in zip(prompts, lengths, strict=True)]


def draw_unpadding(lengths: Sequence[int], unlabelled: Sequence[int]) -> None:
    """A padded batch, the packed row that the layers see, and what reaches the last product.

    Row i has `lengths[i]` real tokens, of which the first `unlabelled[i]` have no label.
    """
    rows = _checked_rows(lengths, unlabelled)
    longest, offsets = max(map(sum, rows)), [0, *itertools.accumulate(map(sum, rows))]
    scale = min(28, (_RIGHT - _LEFT) / offsets[-1])
    packed_top = 68 + len(rows) * _PITCH
    kept_top = packed_top + 64
    parts, n_kept = [], 0
    for i, (prompt, answer) in enumerate(rows):
        padding = longest - prompt - answer
        # Each token is scored against the next one's label, so what is kept lies one place early.
        from_prompt, from_answer = int(prompt > 0 and answer > 0), max(answer - 1, 0)
        first_kept = offsets[i] + prompt - from_prompt
        n_kept += from_prompt + from_answer
        parts += [
            _tokens(0, 28 + i * _PITCH, scale, prompt=prompt, answer=answer, padding=padding),
            _tokens(offsets[i], packed_top, scale, prompt=prompt, answer=answer),
            _tokens(first_kept, kept_top, scale, prompt=from_prompt, answer=from_answer),
        ]
    for offset, top in itertools.product(offsets, (packed_top, kept_top)):
        parts.append(line(f"M{_LEFT + offset * scale:g} {top - 5}v{_HEIGHT + 10}", width=1.5))

    counts = {
        "the padded batch has": (len(rows) * longest, 28),
        "the layers see": (offsets[-1], packed_top),
        "the last product needs": (n_kept, kept_top),
    }
    titles = []
    for words, (count, top) in counts.items():
        titles.append(f"{words} {count:,} token{'' if count == 1 else 's'}")
        parts.append(label(_LEFT, top - 18, titles[-1], "start"))
    caption = (
        "The layers see the rows end to end, with no padding. Each token predicts the next, so "
        "the last product needs only those whose next token has a label: from the last of a "
        "prompt to the last but one of its answer."
    )
    alt = f"Rows of prompt, answer and padding: {', '.join(titles)}."
    show_figure("".join(parts) + _key(kept_top + 42), WIDTH, kept_top + 68, alt, caption)
