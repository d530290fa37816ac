"""`moesim trace synth`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from moesim.cli._outputs import reserve
from moesim.cli._remake import command_line

REQUESTS, PROMPT_TOKENS, DECODE_TOKENS = 32, 64, 128  # unless a real trace gives them


def command(
    out: Annotated[Path, typer.Option("--out", "-o", help="The trace to write.")],
    model: Annotated[str | None, typer.Option(help="A preset, a config.json or a Hugging Face id.")] = None,
    like: Annotated[Path | None, typer.Option(help="A trace, a load table or saved statistics to take after.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="MoE layers.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="In each layer.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Experts for each token and layer.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=2**22, help="A quarter become the profile.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=0, max=10**8, help="In each request.")] = None,
    decode_tokens: Annotated[int | None, typer.Option(min=0, max=10**8, help="In each request.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    save_statistics: Annotated[Path | None, typer.Option(help="Keep the fit as JSON, to use as --like.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
) -> None:
    """Make synthetic routing with the skew, reuse and affinity of real routing.

    The shape comes from the options, then --model, then --like. Lengths are by default those of a --like trace,
    or else 32 requests of 64 + 128 tokens. With no --like, the statistics are those of the model's family, or are
    predicted from its shape.
    """
    from moesim.errors import InputError, located
    from moesim.study.trust import routing_trust
    from moesim.system.model import load_model
    from moesim.trace import Trace, save_trace
    from moesim.trace.synth import load_like, statistics_of, synthesise

    if out == save_statistics:
        raise InputError(f"{out} cannot hold both the trace and its statistics. Choose another name for one.")
    for path in filter(None, (out, save_statistics)):
        reserve(path, force, like)
    real, shape = load_like(like) if like else None, load_model(model) if model else None
    wish = _taken_from(real, requests)
    if shape:
        wish |= {"layers": shape.layers, "experts": shape.experts, "top_k": shape.top_k} | shape.router
    given = {"layers": layers, "experts": experts, "top_k": top_k}
    reshaped = {name: value for name, value in given.items() if value is not None}
    lengths = {"requests": requests, "prompt_tokens": prompt_tokens, "decode_tokens": decode_tokens}
    wish |= reshaped | {name: value for name, value in lengths.items() if value is not None}
    if missing := [f"--{name.replace('_', '-')}" for name in given if name not in wish]:
        raise InputError(f"The model's shape is not known. Add --model, or {', '.join(missing)}.")

    with located(like):
        statistics = statistics_of(real, **{name: wish[name] for name in (*given, "family", "shared") if name in wish})
    trace = synthesise(**wish, seed=seed, like=statistics)
    about = replace(trace.provenance, command=command_line())
    if shape:
        about = replace(about, model=shape.name, config=shape.config | reshaped)
    elif isinstance(real, Trace) and not reshaped:
        about = replace(about, model=real.provenance.model, config=real.provenance.config)
    save_trace(replace(trace, provenance=about), out)
    if save_statistics:
        statistics.save(save_statistics)
    print(f"Wrote {out}: {trace.outline}.", routing_trust(asdict(about)), sep="\n")


def _taken_from(real: Any, requests: int | None) -> dict[str, Any]:
    """The lengths and the shape that `--like` gives."""
    import numpy as np

    from moesim.trace import Trace

    if isinstance(real, Trace):
        own = np.arange(requests or real.requests) % real.requests
        decode = np.diff(real.bounds) - real.prompt_tokens
        lengths = {"requests": len(own), "prompt_tokens": real.prompt_tokens[own], "decode_tokens": decode[own]}
        return lengths | {"layers": real.layers, "experts": real.experts, "top_k": real.top_k}
    lengths = {"requests": REQUESTS, "prompt_tokens": PROMPT_TOKENS, "decode_tokens": DECODE_TOKENS}
    if isinstance(real, np.ndarray):
        return lengths | {"layers": real.shape[0], "experts": real.shape[1]}
    return lengths | ({"layers": len(real.rates), "experts": real.rates.shape[1], "top_k": real.top_k} if real else {})
