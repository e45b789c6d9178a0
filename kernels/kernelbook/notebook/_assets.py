"""Shows the figures in assets/. They need only a browser, so they work on the static site."""

import html
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from IPython.display import HTML, display

from kernelbook.notebook._style import CAPTION_STYLE, FIGURE_CLASSES
from kernelbook.runtime import ON_GPU

ASSETS = Path(__file__).parent / "assets"


def can_measure_live() -> bool:
    """Whether a widget would have a GPU behind it when the reader moves it."""
    return ON_GPU and not os.environ.get("KERNELBOOK_STATIC_SITE")


def show_asset(name: str, data: dict[str, Any], caption: str) -> None:
    """Shows `name`.html, and runs the `mount(root, data)` of `name`.js on it."""
    markup, script, shared, style = (
        (ASSETS / file).read_text(encoding="utf-8")
        for file in (f"{name}.html", f"{name}.js", "figure.js", "figure.css")
    )
    # Or JupyterLab would take the arrow keys and Enter to move between cells.
    markup = re.sub(r"<(input|button) ", r'<\1 data-lm-suppress-shortcuts="true" ', markup)
    root = f"kb-{uuid.uuid4().hex}"
    arguments = json.dumps(data).replace("<", "\\u003c")  # or a label could end the script
    display(
        HTML(
            f"<style>{style}</style>"
            f'<figure id="{root}" class="{FIGURE_CLASSES} kb-interactive kb-{name}">'
            f'{markup}<figcaption style="{CAPTION_STYLE}">{html.escape(caption)}'
            "</figcaption></figure>"
            f'<script>(() => {{\n{shared}\n{script}\nmount(document.getElementById("{root}"), '
            f"{arguments});}})();</script>"
        )
    )
