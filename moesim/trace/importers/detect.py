"""Which reader a file needs."""

import codecs
from pathlib import Path
from typing import Any

import numpy as np

from moesim.errors import InputError, located
from moesim.files import file_contains
from moesim.text import NOT_UTF8
from moesim.trace.arrays import is_array_file
from moesim.trace.documents import numbers
from moesim.trace.file import is_trace_file
from moesim.trace.importers.arrays import read_arrays
from moesim.trace.importers.checks import routed_layers
from moesim.trace.importers.dump import Dump, Loads, Options, Refusal
from moesim.trace.importers.engines import llama_cpp
from moesim.trace.importers.engines.megatron import is_router_trace, read_router_trace
from moesim.trace.importers.engines.responses import is_response, read_responses
from moesim.trace.importers.engines.sglang_recorder import is_recording, read_recording
from moesim.trace.importers.evidence import start_with_counter
from moesim.trace.loads import counts_of, first_document, is_load_table
from moesim.trace.torch_files import is_torch_file
from moesim.trace.trace import check_shape

_PLACEMENT = "physical_to_logical_map"
_UNREAD = {  # by how they start
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): "this is a pickle, which could run code. Where you trust it, "
    "load it and save its ids with json.dump or numpy.save.",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"7z\xbc"): "this is compressed. Unpack it, and import what it holds.",
    (b"\x1f\x8b",): "this is gzipped. Add .gz to its name, or unpack it.",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): NOT_UTF8,
}


def read_dump(path: Path, options: Options) -> Dump | np.ndarray:
    """A dump of tokens, or the loads `[layers, experts]` of a table that has none."""
    with located(path):
        if (model := options.model) and options.experts not in (None, model.experts):
            raise Refusal(f"{model.name} has {model.experts} experts. Leave out --experts.", {"experts": None})
        check_shape(1, 1, 1, options.experts or 1)
        if isinstance(found := _read(path, options), Dump):
            return found
        experts = found.counts.shape[1]
        if model and experts != model.experts:
            raise InputError(f"it counts {experts} experts, but {model.name} has {model.experts}. Check --model.")
        return found.counts[routed_layers(found.counts.sum(axis=1) == 0, found.layer_numbers, model)]


def load_expert_map(path: Path) -> np.ndarray:
    """`[all layers, slots]`, from a file for SGLang's `--init-expert-location`."""
    with located(path):
        document = first_document(path)
        return numbers(document.get(_PLACEMENT) if isinstance(document, dict) else None, _PLACEMENT, (2,))


def _read(path: Path, options: Options) -> Dump | Loads:
    suffix, described = path.suffix.lower(), bool(options.select or options.axes)
    if is_trace_file(path) and file_contains(path, b"moesim.trace"):
        raise InputError("this is already a trace. Use it as it is.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError("a workbook is not read. Export its sheet as text, with commas or tabs between the cells.")
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith(llama_cpp.MAGIC):
        return llama_cpp.read_cache_trace(path)
    if is_trace_file(path) or suffix == ".parquet":
        return _read_nested(path, None, options)
    document = first_document(path)
    if document is None and is_array_file(path):
        return read_arrays(path, options) or _read_nested(path, None, options)
    if document is None and suffix != ".gz":
        _check_text(start)
    if not described and (known := _read_known(path, document, options) or _read_table(path, document, options)):
        return known
    return _read_nested(path, document, options)


def _check_text(start: bytes) -> None:
    for starts, cause in _UNREAD.items():
        if start.startswith(starts):
            raise InputError(cause)
    if any(byte < 9 for byte in start):
        raise InputError(
            f"this is binary, in no layout that moesim knows: it starts with {start[:12].hex(' ')}. Read it with the "
            "code that wrote it, and save the ids with numpy.save, as [tokens, layers, k]."
        )


def _read_known(path: Path, document: Any, options: Options) -> Dump | Loads | None:
    """What a server or a framework wrote."""
    if is_response(document):
        return read_responses(path, options)
    if is_router_trace(document) and not is_torch_file(path):
        return read_router_trace(path)
    if options.expert_map is not None and (is_load_table(document) or is_recording(document)):
        cause = "the recorder's files give logical ids or a map of their own. Leave out --expert-map."
        raise Refusal(cause, {"expert_map": None})
    if is_load_table(document) and not (isinstance(document, list) and start_with_counter(document)):
        return Loads(counts_of(document))
    if is_recording(document):
        return read_recording(document)
    if isinstance(document, dict) and _PLACEMENT in document:
        raise InputError(
            "this is a placement, and holds no routing. Name it as a policy's `placement` in a scenario, "
            "or give it as --expert-map when you import a dump of physical ids."
        )
    return None


def _read_table(path: Path, document: Any, options: Options) -> Dump | Loads | None:
    from moesim.trace.importers.table.reader import read_flat  # pandas is slow to import

    return None if is_torch_file(path) else read_flat(path, document is not None, options)


def _read_nested(path: Path, document: Any, options: Options) -> Dump | Loads:
    from moesim.trace.importers.nested.reader import read_nested  # as above
    from moesim.trace.importers.nested.values import read_value

    try:
        if is_torch_file(path):
            return read_nested(document, options)
        value = read_value(path)
        return read_nested(value, options, is_array_file(path) or (document is not None and value != document))
    except RecursionError as error:
        raise InputError("it has lists too deep to be routing. Check the capture.") from error
