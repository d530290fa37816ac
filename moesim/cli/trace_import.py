"""`moesim trace import`."""

import shlex
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moesim.cli._outputs import reserve
from moesim.cli._remake import command_line
from moesim.cli.trace_synth import DECODE_TOKENS, PROMPT_TOKENS, REQUESTS

if TYPE_CHECKING:
    import numpy as np

    from moesim.system.model import Model
    from moesim.trace.importers import Options


def command(
    dump: Annotated[Path, typer.Argument(metavar="FILE", help="The dump.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The trace to write; for a load table, also a .json.")],
    model: Annotated[str | None, typer.Option(help="A preset, a config.json or a Hugging Face id.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="How many experts a layer has.")] = None,
    select: Annotated[
        str | None, typer.Option(metavar="EXPRESSION", help="JMESPath for the part of the file that is the routing.")
    ] = None,
    axes: Annotated[
        str | None, typer.Option(help="What each level runs over, from the outermost, such as layer,token.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=NAME", help="A column for request, token, phase, layer, slot, experts, weights or count."
        ),
    ] = None,
    expert_map: Annotated[
        Path | None, typer.Option(help="JSON with physical_to_logical_map, for physical ids.")
    ] = None,
    partial_prompts: Annotated[bool, typer.Option("--partial-prompts", help="The server skipped prompt rows.")] = False,
    drop_unfilled: Annotated[bool, typer.Option("--drop-unfilled", help="Leave out tokens that lack rows.")] = False,
    keep_repeats: Annotated[bool, typer.Option("--keep-repeats", help="Keep warm-up, and loops.")] = False,
    keep_loops: Annotated[bool, typer.Option("--keep-loops", help="Keep endings that repeat themselves.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
) -> None:
    """Turn another tool's dump into a trace.

    It reads vLLM and SGLang responses (JSON or JSONL), SGLang's recorder, Megatron's router traces, llama.cpp's
    cache traces and imatrix files, and your own tables, JSON, arrays and .pt files. If it cannot tell how yours is
    laid out, it shows the file's structure and the command that reads it.
    """
    from moesim.errors import InputError
    from moesim.system.model import load_model
    from moesim.trace import load_trace
    from moesim.trace.importers import Dump, Options, import_dump, load_expert_map, read_dump
    from moesim.trace.importers.checks import sanity_warnings
    from moesim.trace.importers.mending import working_options

    reserve(out, force, dump, expert_map)
    if any("=" not in pair for pair in column or []):
        raise InputError("Write --column as ROLE=NAME, such as --column experts=chosen.")
    shape = load_model(model) if model else None
    options = Options(
        shape,
        {role.strip().lower(): name for role, name in (pair.split("=", 1) for pair in column or [])},
        load_expert_map(expert_map) if expert_map else None,
        partial_prompts,
        drop_unfilled,
        keep_repeats,
        keep_loops,
        select,
        tuple(_axis(name) for name in axes.split(",")) if axes else (),
        experts,
    )
    remake = command_line()
    try:
        found = read_dump(dump, options)
        if isinstance(found, Dump):
            layout, notes = found.layout, import_dump(found, dump, out, options, remake)
    except InputError as error:
        lines = [str(error)]
        for mended, outline in working_options(error, dump, options):
            lines += [f"This gives {outline}:", _command(dump, out, mended, model, expert_map, force)]
        raise InputError("\n".join(lines)) from error
    if not isinstance(found, Dump):
        if out.suffix.lower() != ".json" and shape is None:
            table = _command(dump, _free_table(out), options, model, expert_map, force)
            raise InputError(
                f"{dump} is a load table, with no tokens. Add --model for a synthetic trace with these loads. "
                f"This writes the table, for a scenario's `profile` or `moesim trace synth --like`:\n{table}"
            )
        _write_loads(found, out, shape, remake)
        return
    del found  # a table's ids are in memory, and are about to be mapped from the trace
    trace = load_trace(out)
    print(f"Wrote {out} from {layout}: {trace.outline}.", *notes, sep="\n  ")
    for warning in sanity_warnings(trace):
        print(f"warning: {warning}", file=sys.stderr)


def _axis(name: str) -> str:
    name = name.strip().lower().removesuffix("s")
    return "slot" if name == "k" else name


def _command(dump: Path, out: Path, options: "Options", model: str | None, expert_map: Path | None, force: bool) -> str:
    """The command line that has these options."""
    values = [
        ("--model", options.model and model),
        ("--select", options.select),
        ("--axes", ",".join(options.axes)),
        ("--experts", options.experts),
        ("--expert-map", options.expert_map is not None and expert_map),
        *(("--column", f"{role}={name}") for role, name in options.columns.items()),
    ]
    words = ["moesim", "trace", "import", str(dump), "-o", str(out)]
    words += [word for option, value in values if value for word in (option, str(value))]
    flags = ("partial_prompts", "drop_unfilled", "keep_repeats", "keep_loops")
    words += [f"--{flag.replace('_', '-')}" for flag in flags if getattr(options, flag)]
    return shlex.join(words + ["--force"] * force)


def _free_table(out: Path) -> Path:
    names = (out.with_name(f"{out.stem}-loads{number or ''}.json") for number in count())
    return next(name for name in names if not name.exists())


def _write_loads(loads: "np.ndarray", out: Path, model: "Model | None", remake: str) -> None:
    from moesim.trace import save_trace
    from moesim.trace.loads import save_loads

    if out.suffix.lower() == ".json" or model is None:
        save_loads(loads, out)
        print(f"Wrote {out}: loads of {loads.shape[0]} layers × {loads.shape[1]} experts.")
        return

    from moesim.trace.synth import synthesise

    shape = (model.layers, model.experts, model.top_k, REQUESTS, PROMPT_TOKENS, DECODE_TOKENS)
    trace = synthesise(*shape, like=loads, **model.router)
    about = replace(trace.provenance, model=model.name, config=model.config, command=remake)
    save_trace(replace(trace, provenance=about), out)
    print(f"Wrote {out}: {trace.outline}.\nA load table has no tokens, so it is {about.data}.")
