"""The JSON documents of a dump: one, a list of them, or one after another as in JSONL or an event stream."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moesim.errors import InputError
from moesim.text import open_text

_BLOCK = 1 << 20  # characters
# Spaces, comment lines, and the framing of server-sent events, with the headers that `curl -i` puts above them.
_BETWEEN = re.compile(r"(?:\s+|data:|\[DONE\]|(?:#|//|```|:|event:|id:|retry:).*|HTTP/.*(?:\n[\w-]+:.*)*)*")
_LOG_LINE = re.compile(r'\[[^][{}"\n]*\][^#\n]*[A-Za-z]')  # such as `[12:00:01] layer 3`


def is_json(path: Path) -> bool:
    """Whether the first thing in it opens an object or a list."""
    with open_text(path, errors="replace") as file:
        text = file.read(_BLOCK)
    return text.startswith(("{", "["), start := _skip(text, 0)) and not _LOG_LINE.match(text, start)


def read_documents(path: Path) -> Iterator[Any]:
    """Each top-level value in turn, holding only about one in memory."""
    decoder, text, start, lines = json.JSONDecoder(), "", 0, 0
    try:
        with open_text(path) as file:
            while more := file.read(max(_BLOCK, len(text) - start)) + file.readline():
                lines, text, start = lines + text.count("\n", 0, start), text[start:] + more, 0
                while (start := _skip(text, start)) < len(text):
                    try:
                        document, start = decoder.raw_decode(text, start)
                    except json.JSONDecodeError as error:
                        if error.pos < len(text):
                            raise
                        break  # the value goes on in the next block
                    yield document
            if start < len(text):
                decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise InputError(f"line {lines + error.lineno}: this is not valid JSON ({error.msg}). Is it whole?") from error
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError("it has a number too long, or lists too deep, to be routing. Check the capture.") from error


def numbers(value: Any, name: str, dimensions: tuple[int, ...], kinds: str = "iu") -> np.ndarray:
    """Nested lists or an array, checked to be a full block of whole numbers, or of the numpy `kinds` given."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in kinds or array.ndim not in dimensions or not array.size:
        raise InputError(
            f"'{name}' must be {'whole ' * ('f' not in kinds)}numbers in {' or '.join(map(str, dimensions))} "
            "dimensions, with rows of one length. Check that the file is as the tool wrote it."
        )
    return array


def _skip(text: str, start: int) -> int:
    between = _BETWEEN.match(text, start)
    assert between
    return between.end()
