"""From a file to its documents. docs/text.md describes the formats."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from kernelbook.text._records import Document, from_json, from_table

_MOST_BYTES = 2**30
_MOST_DOCUMENTS = 2**22  # as many as `pack_batches` takes
_FORMATS = ("paragraphs", "lines", "whole", "json", "jsonl", "csv", "tsv")
_SUFFIXES = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_CONTROL_CHARACTERS = re.compile(r"[\x01-\x08\x0e-\x19]")  # not tabs, line ends or colour codes
_ENCODING_ADVICE = (
    "If it is text, save it as UTF-8 or name its encoding, such as encoding='cp1252' or 'utf-16'. "
    "If it is compressed, or a workbook or Parquet, export it as JSONL or CSV."
)


def read_documents(
    path: str | os.PathLike[str],
    *,
    encoding: str = "utf-8-sig",
    format: str | None = None,
    field: str | None = None,
) -> list[Document]:
    """The documents in a file of up to 1 GiB. Each is a string, or a chat: a list of messages.

    A "json", "jsonl", "csv" or "tsv" file has one in each record, under `field`, which by default
    is "text" or "messages", in any letter case. In plain text, they are "paragraphs" with blank
    lines between, or "lines", or the "whole" file. `format` names one of those seven; by default
    the file's suffix does, and any other suffix means paragraphs.
    """
    if format not in (None, *_FORMATS):
        raise ValueError(f"format must be one of {_FORMATS}, got {format!r}")
    if not isinstance(field, str | None):
        raise TypeError(f"field must be a name, got {type(field).__name__}")
    file = Path(path).expanduser()
    try:
        text = _decode(_read(file), encoding)
        found = _split(text, format or _SUFFIXES.get(file.suffix.lower()), field)
        not_blank = (d for d in found if isinstance(d, list) or d.strip())
        documents = list(itertools.islice(not_blank, _MOST_DOCUMENTS + 1))
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if not documents:
        raise ValueError(f"{path} has no text in it")
    if len(documents) > _MOST_DOCUMENTS:
        raise ValueError(f"{path} has more than {_MOST_DOCUMENTS:,} documents. Take a part of it.")
    return documents


def _read(path: Path) -> bytearray:
    raw, size = bytearray(), path.stat().st_size
    with path.open("rb") as file:
        # A pipe has no size to ask for, and may never end.
        while max(size, len(raw)) <= _MOST_BYTES:
            if not (chunk := file.read(2**20)):
                return raw
            raw += chunk
    raise ValueError("it is larger than the limit of 1 GiB. Take a part of it.")


def _decode(raw: bytearray, encoding: str) -> str:
    """The text, with every kind of line end turned into "\\n"."""
    problem = f"it is not {encoding.removesuffix('-sig')} text"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        cause = f"line {line} has the byte {byte:#04x}"
        raise ValueError(f"{problem}: {cause}. {_ENCODING_ADVICE}") from error
    # Binary data and UTF-16 can be valid UTF-8. Real text has a stray control character at most.
    start = text[:10_000]
    if "\0" in text or len(_CONTROL_CHARACTERS.findall(start)) > len(start) / 20:
        raise ValueError(f"{problem}: it has NUL or other control characters. {_ENCODING_ADVICE}")
    text = text.replace("\ufeff", "")  # files that were joined have byte-order marks in the middle
    # The look-behind stops the search from starting again at every "\r" of a long run.
    return re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n")


def _split(text: str, format: str | None, field: str | None) -> Iterable[Document]:
    if format in ("json", "jsonl"):
        return from_json(text, field)
    if format in ("csv", "tsv"):
        return from_table(text, field, "\t" if format == "tsv" else ",")
    if field is not None:
        raise ValueError(
            f"field={field!r} is for a file of records, and this is taken for plain text. "
            "Pass format='jsonl', 'json', 'csv' or 'tsv'."
        )
    if format == "whole":
        return [text.rstrip()]
    if format == "lines":
        return (line[0].rstrip() for line in re.finditer(".+", text))
    paragraphs = re.split(r"\n\s*\n", f"\n\n{text}".rstrip(), maxsplit=_MOST_DOCUMENTS + 1)[1:]
    if format is None:
        _refuse_if_ambiguous(paragraphs)
    return (paragraph.rstrip() for paragraph in paragraphs)


def _refuse_if_ambiguous(paragraphs: list[str]) -> None:
    if paragraphs and re.match(r'[\s\[]*\{\s*"|\s*\[\s*"[^"\n]*"\s*[,\]]', paragraphs[0]):
        raise ValueError(
            "it begins like JSON, but its name does not end in .json or .jsonl. "
            "Pass format='json', or format='paragraphs' if it is plain text."
        )
    # Two lines are let through, as a question and its answer.
    if len(paragraphs) == 1 and (n_lines := paragraphs[0].count("\n") + 1) > 2:
        raise ValueError(
            f"it has {n_lines} lines and no blank line between them, so it could be one document "
            f"or {n_lines}. Pass format='whole' or format='lines' to choose, or format='csv' if "
            "it is a table."
        )
