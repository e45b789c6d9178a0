"""Puts text into Markdown so that it reads the same on the site, in JupyterLab and on Colab."""

import re

# MathJax reads the finished page, so it would pair two dollars however Markdown had escaped them.
# It does not look from one element into the next.
_SUBSTITUTES = {
    "$": "<span>&#36;</span>",
    "\\": "<span>&#92;</span>",
    "<": "&lt;",
    ">": "&gt;",
    "&": "&amp;",
    "[": "&#91;",
    "]": "&#93;",
    "~": "&#126;",
    "\n": "<br>",
}
_SPECIAL = re.compile(r"[$\\<>&\[\]\n|*`~]|(?<![^\W_])_|_(?![^\W_])")  # a_b is never emphasis
_STARTS_A_BLOCK = re.compile(r"\A *(?:\d+(?=[.)](?: |$))|(?=[#%:]|[-+](?:[-+ ]|$)))")
_INLINE = re.compile(
    r"""
      (?P<code> (?P<ticks>`+) (?!`) [^\n]*? [^`\n] (?P=ticks) (?!`) )
    | (?P<maths> (?<![\w$]) \$ (?![\s$]) [^$\n]* [^\s$] \$ (?![\w$]) )
    | (?<![\w*]) (?P<stars>\*{1,3}) (?P<stressed> [^\s*] (?:[^\n]*?[^\s*])?? ) (?P=stars) (?![\w*])
    | (?<![\w!\]]) \[ (?P<link>[^\[\]\n]+) \] (?P<address> \( [^\s()|<>]+ \) )
    | (?P<escaped> \\[_*|`\#\[\]] | &\#?\w+; | <br> | <span>&\#\d+;</span> )
    """,
    re.VERBOSE,
)


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: _SUBSTITUTES.get(match[0], f"\\{match[0]}"), text)


def _with_plain_line_ends(text: object) -> str:
    return "\n".join(str(text).splitlines())


def literal(text: object) -> str:
    """Markdown that shows as exactly this text. Use it for a name or a message in `say`."""
    markdown = _escaped(_with_plain_line_ends(text))
    if start := _STARTS_A_BLOCK.match(markdown):
        end = start.end()
        return f"{markdown[:end]}&#{ord(markdown[end])};{markdown[end + 1 :]}"
    return markdown


def table_cell(value: object) -> str:
    """Keeps code, maths, emphasis with stars, links and escapes. All else is text."""
    text, pieces, done = _with_plain_line_ends(value), [], 0
    for match in _INLINE.finditer(text):
        if match["code"]:
            kept = re.sub(r"\\?\|", r"\\|", match[0])
        elif match["maths"]:
            kept = match[0].replace(r"\|", r"\Vert{}").replace("|", r"\vert{}")
        elif match["stars"]:
            kept = match["stars"] + table_cell(match["stressed"]) + match["stars"]
        elif match["link"]:
            kept = f"[{table_cell(match['link'])}]{match['address']}"
        else:
            kept = match[0]
        pieces += [_escaped(text[done : match.start()]), kept]
        done = match.end()
    return "".join(pieces) + _escaped(text[done:])


def code_block(language: str, code: str) -> str:
    """Its fence is longer than any in the code."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
