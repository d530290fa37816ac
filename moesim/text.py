"""Text files, which are UTF-8 and may be gzipped, and the JSON in them."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from moesim.errors import InputError

NOT_UTF8 = "this is not UTF-8 text: it has another encoding, or is not text. Save it as UTF-8."


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: {NOT_UTF8}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this is not a whole gzip file. If it is unpacked, take .gz off its name.") from error


def read_text(path: Path, most: int) -> str:
    with open_text(path) as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise InputError(f"{path} is past the limit of {most:,} bytes. Check that it is the right file, or split it.")
    if "\0" in text:  # UTF-16 with no mark at its start decodes as UTF-8
        raise InputError(f"{path}: {NOT_UTF8}")
    return text


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this is not valid JSON ({error}). Write one whole object a line.") from error


def json_objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole object that begins a line or a list, with its line. A program's output has other text between them.

    Objects that share a line count as one line each.
    """
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    for start in (match.end() - 1 for match in re.finditer(r"(?m)(^|\[|\},)[ \t]*\{", text)):
        with suppress(ValueError, RecursionError):
            if start >= end:
                line, counted = line + max(text.count("\n", counted, start), bool(end)), start
                record, end = decoder.raw_decode(text, start)
                yield line, record
