"""`moesim capture`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moesim import units
from moesim.cli._outputs import reserve
from moesim.cli._remake import command_line
from moesim.errors import InputError, located

if TYPE_CHECKING:
    from rich.progress import Progress

    from moesim.models.capture.generate import Capture
    from moesim.models.prompts import Prompt, Sampling
    from moesim.trace import Trace

_UNUSED_BY = {
    "pretrained": ("a Hugging Face model", "sample"),
    "checkpoint": ("a checkpoint from `moesim train`", "batch-size temperature system dtype revision parts partial"),
    "gguf": ("a GGUF file", "profile batch-size device dtype revision parts partial pool-variance sample hidden"),
}


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or folder, a GGUF file, or one from `moesim train`.")],
    prompts: Annotated[Path, typer.Option(help="A prompt a line, or JSONL. For a checkpoint, also a data folder.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The trace to write.")],
    profile: Annotated[
        Path | None, typer.Option(help="Other prompts, for policies to learn from.  [default: half of --prompts]")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=2, help="The most tokens to generate for each prompt.")] = 128,
    requests: Annotated[int | None, typer.Option(min=1, help="Take only this many of each file.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts generated together.")] = 16,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. By default, the model's own.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message for prompts that have none.")] = None,
    chat: Annotated[bool, typer.Option(help="Put prompts in the model's chat template, if it has one.")] = True,
    seed: Annotated[int, typer.Option(min=0, help="For sampling, and for choosing the profile.")] = 0,
    device: Annotated[
        str, typer.Option(help="auto, cpu, cuda, cuda:N, or spread over all GPUs and the host.")
    ] = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="Of the weights. auto is their own, or float32 where a CPU is faster so and has room."),
    ] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    forecasts: Annotated[bool, typer.Option(help="Fit forecasts, and the routers' variance.")] = True,
    token_ids: Annotated[bool, typer.Option(help="Keep the token ids, which spell the text.")] = True,
    hidden: Annotated[bool, typer.Option("--hidden", help="Keep the routers' inputs, to train predictors on.")] = False,
    hidden_limit: Annotated[str, typer.Option(metavar="SIZE", help="The most that --hidden may keep.")] = "4 GB",
    keep_loops: Annotated[bool, typer.Option("--keep-loops", help="Keep endings that repeat themselves.")] = False,
    pool_variance: Annotated[bool, typer.Option("--pool-variance", help="Ablation: one variance a layer.")] = False,
    sample: Annotated[bool, typer.Option("--sample", help="Route a checkpoint on posterior samples.")] = False,
    parts: Annotated[Path | None, typer.Option(help="Keep finished requests in this folder, for reuse.")] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Use only what an interrupted capture finished.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the trace if it exists.")] = False,
    *,
    context: typer.Context,
) -> None:
    """Record how a model routes. Run an interrupted capture again, and it goes on where it stopped."""
    reserve(out, force, prompts, profile, Path(model))
    remake = command_line(with_text=token_ids)
    kind = _kind_of(model)
    _refuse_unused(context, kind, model)
    limit = _hidden_limit(hidden_limit, token_ids) if hidden else 0
    if kind == "checkpoint":
        from moesim.models.bayes.capture import capture_checkpoint

        trace = capture_checkpoint(
            Path(model),
            prompts,
            profile=profile,
            new_tokens=new_tokens,
            requests=requests,
            sample=sample,
            forecasts=forecasts,
            pool_variance=pool_variance,
            seed=seed,
            device=device,
            command=remake,
            hidden=limit,
        )
        _save(trace, out, forecasts, token_ids)
        return

    from moesim.models.prompts import Sampling, read_prompts

    if prompts.is_dir():
        raise InputError(
            f"{prompts} is a folder, and {model} is not the checkpoint of a token or image model, which could read "
            "one. Name the checkpoint.safetensors that `moesim train` wrote, or a file with a prompt a line."
        )
    profiled = read_prompts(profile)[:requests] if profile else []  # before torch loads, to refuse a bad file at once
    texts = profiled + read_prompts(prompts)[:requests]
    sampling = Sampling(new_tokens, batch_size, temperature, seed, chat, system)
    if kind == "gguf":
        trace = _capture_gguf(Path(model), texts, sampling, keep_loops, prompts.name, remake)
        _save(trace, out, False, token_ids)
        if trace.requests < len(texts):
            print(f"It was interrupted, so those are the first of {len(texts):,} prompts.", file=sys.stderr)
            raise typer.Exit(130)
        return

    from moesim.models.bayes.adapted import load_adapted
    from moesim.models.capture.generate import Capture
    from moesim.models.capture.hidden import hidden_bytes, with_hidden

    folder = parts or out.with_name(f"{out.name}.parts")
    pretrained = load_adapted(model, device, dtype, revision, trust_remote_code)
    capture = Capture(pretrained, texts, sampling, folder, forecasts, hidden)
    if hidden and not partial:
        print(f"--hidden keeps up to {units.format_size(hidden_bytes(*capture.most_inputs, limit))}.", file=sys.stderr)
    with _saying_what_is_kept(capture, len(texts), folder):
        with _progress() as progress:
            if not partial:
                capture.generate(progress)
            trace = capture.trace(progress, model, prompts.name, remake, pool_variance, keep_loops, len(profiled))
        trace = with_hidden(trace, [part for part in capture.parts if part.is_whole()], limit) if hidden else trace
        _save(trace, out, forecasts, token_ids)
    if not parts and not partial:
        for part in capture.parts:
            part.remove()


def _capture_gguf(
    model: Path, texts: list["Prompt"], sampling: "Sampling", keep_loops: bool, data: str, remake: str
) -> "Trace":
    from moesim.models.gguf.capture import GgufCapture
    from moesim.trace import Provenance

    capture, about = GgufCapture(model, sampling, keep_loops), Provenance(data=data, command=remake)
    with _progress() as progress:
        return capture.trace(texts, about, lambda each: progress.track(each, description="Generating"))


@contextmanager
def _saying_what_is_kept(capture: "Capture", requests: int, folder: Path) -> Iterator[None]:
    """If the block is interrupted, or cannot write."""
    try:
        yield
    except (KeyboardInterrupt, OSError):
        if finished := sum(part.is_whole() for part in capture.parts):
            print(
                f"{finished} of {requests} requests are kept in {folder}. "
                "Run the same command to go on, or add --partial for a trace of those alone.",
                file=sys.stderr,
            )
        raise


def _progress() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True))


def _kind_of(model: str) -> str:
    from moesim.system.readers.sources import is_gguf

    if is_gguf(Path(model)) or model.lower().endswith(".gguf"):
        return "gguf"
    if not (Path(model).is_file() or model.endswith(".safetensors")):
        return "pretrained"
    from moesim.models.bayes.checkpoint import is_own_model

    return "checkpoint" if is_own_model(model) else "pretrained"  # an adapter is captured as its model is


def _refuse_unused(context: typer.Context, kind: str, model: str) -> None:
    what, options = _UNUSED_BY[kind]
    for option in options.split():
        if getattr(context.get_parameter_source(option.replace("-", "_")), "name", "") == "COMMANDLINE":
            raise InputError(f"--{option} does nothing for {model}, which is {what}. Leave it out.")


def _hidden_limit(text: str, token_ids: bool) -> int:
    if not token_ids:
        raise InputError(
            "The routers' inputs give the text away, as token ids do. Leave out --hidden or --no-token-ids."
        )
    with located("--hidden-limit"):
        return max(int(units.size(text)), 1)


def _save(trace: "Trace", out: Path, forecasts: bool, token_ids: bool) -> None:
    from moesim.trace import save_trace
    from moesim.trace.coverage import measure

    save_trace(trace if token_ids else replace(trace, token_ids=None), out)
    print(
        f"{out}: {trace.requests:,} requests ({trace.profile.sum():,} are the profile), "
        f"{trace.decode.sum():,} decode tokens, {trace.layers} layers, top {trace.top_k} of {trace.experts} experts."
    )
    if trace.hidden is not None:
        print(f"Router inputs, {list(trace.hidden.shape)} in float16, take {units.format_size(trace.hidden.nbytes)}.")
    if "loops" in trace.provenance.notes:
        print(trace.provenance.notes["loops"])
    names = [name for name in trace.signals if name.startswith("forecast.")]
    if names:
        print(f"  {'On replayed requests':<22}{'recall':>7}{'coverage of 90% sets':>22}{'set size':>10}")
    elif forecasts:
        print("It has no forecasts: they need four or more requests, with ten or more tokens generated for each.")
    for name in names:
        skill = measure(trace, name, [0.1])
        print(f"  {name:<22}{skill.recall:>7.3f}{skill.coverage[0.1]:>22.3f}{skill.set_size[0.1]:>10.1f}")
