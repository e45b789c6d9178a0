"""From documents to token ids, with a Hugging Face tokenizer."""

from collections.abc import Iterable
from typing import Any

from kernelbook.text._records import Document


def tokenize(documents: Iterable[Document], tokenizer: Any) -> list[list[int]]:
    """Each document's token ids, ready to pack. A chat goes through the tokenizer's template.

    Each ends with one end-of-text token, from which a model learns to stop. It begins with one
    start token if the model expects that.
    """
    if isinstance(documents, str):
        raise TypeError("documents must be a list of documents, got one string")
    if tokenizer.eos_token_id is None:
        raise ValueError("tokenizer must have an eos_token, to end each document with")
    start, end, tokens = _start_of_text(tokenizer), [tokenizer.eos_token_id], []
    for number, document in enumerate(documents):
        is_chat = not isinstance(document, str)
        text = _render(document, tokenizer, f"documents[{number}]")
        if text.rstrip().endswith(tokenizer.eos_token):  # many templates add a newline after it
            text = text.rstrip()
        ids = _encode(text, tokenizer, [] if is_chat else start)
        tokens.append(ids if ids[-1:] == end else ids + end)
    return tokens


def tokenize_prompt(prompt: Document, tokenizer: Any) -> list[int]:
    """Token ids for a model to carry on from. They begin as `tokenize` would begin them. For a
    chat, they end where the assistant's reply starts."""
    text = _render(prompt, tokenizer, "prompt", add_generation_prompt=True)
    return _encode(text, tokenizer, _start_of_text(tokenizer) if isinstance(prompt, str) else [])


def _start_of_text(tokenizer: Any) -> list[int]:
    """The start token, if this tokenizer adds one to plain text. A chat template writes its own."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def _encode(text: str, tokenizer: Any, start: list[int]) -> list[int]:
    # `verbose` would warn of a text longer than the model's context, which packing will cut.
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return ids if ids[: len(start)] == start else start + ids


def _render(document: Document, tokenizer: Any, name: str, **options: bool) -> str:
    if isinstance(document, str):
        return document
    if not (isinstance(document, list) and document and isinstance(document[0], dict)):
        raise TypeError(f"{name} must be text or a list of messages, got {document!r:.60}")
    if not tokenizer.chat_template:
        raise ValueError(
            f"{name} is a chat, and the tokenizer has no chat template. "
            "Use the model's instruction-tuned version, or set tokenizer.chat_template."
        )
    from jinja2 import TemplateError  # torch depends on it

    try:
        return tokenizer.apply_chat_template(document, tokenize=False, **options)
    except TemplateError as error:  # such as "roles must alternate"
        raise ValueError(f"The tokenizer's chat template refuses {name}: {error}") from error
