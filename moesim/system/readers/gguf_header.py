"""The metadata and the list of tensors in a GGUF file, or in all parts of a split one. No weight is read."""

import re
import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from moesim.errors import InputError

_LONG = 4096  # entries: only a tokenizer's arrays are longer
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)


class Stored(NamedTuple):
    params: int
    bytes: int
    format: str


class _Header(GGUFReader):
    """The package's reader makes arrays of each token of the vocabulary, which takes seconds, and maps the weights."""

    sizes: dict[str, Stored]

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            order = "<" if self.endianess.name == "LITTLE" else ">"
            data, start = self.data.data, orig_offs + 12
            kind, count = struct.unpack_from(f"{order}IQ", data, orig_offs)
            if count > _LONG:
                if count > len(data):
                    raise ValueError("an array is longer than the file")
                if kind != GGUFValueType.STRING:
                    return 12 + count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize, [], [], []
                length = struct.Struct(f"{order}Q").unpack_from
                for _ in range(count):
                    start += 8 + length(data, start)[0]
                return start - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.sizes = {}
        for field in fields:
            params, kind = prod(field.parts[3].tolist()), int(field.parts[4][0])
            if kind not in GGML_QUANT_SIZES:
                raise InputError(f"the tensor {field.name} has type {kind}, which the gguf package does not know.")
            block, size = GGML_QUANT_SIZES[known := GGMLQuantizationType(kind)]
            self.sizes[field.name] = Stored(params, params * size // block, known.name)


def _parts(path: Path) -> list[Path]:
    if not (part := _PART.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{part[1]}-{n + 1:05}-of-{part[2]}{path.suffix}") for n in range(int(part[2]))]


def first_part(path: Path) -> Path:
    """The one that llama.cpp must be given."""
    return _parts(path)[0]


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata without the tokenizer, and each tensor by name. `path` may be any part."""
    paths = _parts(path)
    metadata, tensors = dict[str, Any](), dict[str, Stored]()
    for each in paths:
        if not each.is_file():
            raise InputError(f"its part {each.name} is missing. Put all {len(paths)} parts in one folder.")
        try:
            header = _Header(each)
            wanted = {key: field for key, field in header.fields.items() if not key.startswith("tokenizer.")}
            metadata = {key: field.contents() for key, field in wanted.items()} | metadata
        except InputError:
            raise
        except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
            raise InputError(f"{each.name} has no whole GGUF header ({error}). Download it again.") from error
        tensors |= header.sizes
    if (parts := metadata.get("split.count") or 1) != len(paths):
        raise InputError(f"it is one of {parts} parts. Name them as llama.cpp does: NAME-00001-of-{parts:05}.gguf.")
    return metadata, tensors
