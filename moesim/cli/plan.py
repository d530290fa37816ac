"""`moesim plan`."""

import json
import re
from collections.abc import Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from moesim import units
from moesim.cli import _shared as shared
from moesim.cli._outputs import hold_folder, hold_results
from moesim.errors import InputError, located

if TYPE_CHECKING:
    from moesim.plan.fleet.question import Question
    from moesim.study.workers import Workers

_FLEET = {"--gpus", "--prompt", "--output", "--ttft", "--tpot", "--engine", "--acceptance"}
_MODEL_AND_GPU = {"--gpu", "--bits", "--presets", "--json"}
_LLAMA_CPP = {"--ram", "--quant", "--context", "--kv-type", "--ubatch", "--pcie", "--cores", "--backend", "--build"}
_ALWAYS = {"--model", "--set", "--jobs", "--scheduler", "--report", "--force"}
_TAKES = {
    "one machine": _MODEL_AND_GPU | _LLAMA_CPP | {"--rig", "--memory"},
    "a fleet": _MODEL_AND_GPU | _FLEET | {"--out"},
    "a scenario": {"scenario", "--memory", "--slo", "--quality-loss", "--listed", "--plugin", "--out"},
}


def _machine(text: str, **settings: Any) -> Any:
    return typer.Option(help=f"One machine: {text}", **settings)


def _fleet(text: str, **settings: Any) -> Any:
    return typer.Option(help=f"A fleet: {text}", **settings)


def _build(text: str) -> int:
    if not re.fullmatch(r"b?[1-9]\d{0,5}", text):
        raise typer.BadParameter("Give the number that `llama-server --version` prints, such as b9600 or 9600.")
    return int(text.removeprefix("b"))


def command(
    invocation: typer.Context,
    scenario: Annotated[Path | None, typer.Argument(help="A YAML file; or none, for a machine or a fleet.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A GGUF file, or any model; with a scenario, the one that measures quality.")
    ] = None,
    gpu: Annotated[list[str] | None, _machine("each GPU, or none.  [default: this machine's]")] = None,
    ram: Annotated[str | None, _machine("such as '64 GB DDR5-6000', or '256 GB DDR4-3200, 8 channels'.")] = None,
    quant: Annotated[str | None, _machine("a quantisation, such as Q4_K_M.")] = None,
    bits: Annotated[float | None, _machine("bits for every weight, instead.")] = None,
    context: Annotated[int | None, _machine("tokens of KV cache.  [default: 8192]", min=1)] = None,
    kv_type: Annotated[str | None, _machine("such as q8_0.  [default: f16]")] = None,
    ubatch: Annotated[int | None, _machine("tokens in a micro-batch.  [default: the best]", min=1, max=2**16)] = None,
    pcie: Annotated[str | None, _machine("the first GPU's slot, such as 4.0x4.")] = None,
    cores: Annotated[int | None, _machine("the CPU's.", min=1, max=4096)] = None,
    backend: Annotated[str | None, _machine("cuda, rocm, vulkan, metal or sycl.")] = None,
    build: Annotated[int | None, _machine("llama.cpp's, such as b9600.", parser=_build, metavar="BUILD")] = None,
    presets: Annotated[Path | None, _machine("your own presets, such as `moesim fit` writes.")] = None,
    rig: Annotated[str | None, _machine("which machine of those presets.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One machine, or a fleet: print JSON.")] = False,
    gpus: Annotated[int | None, _fleet("how many of that --gpu it has.", min=1)] = None,
    prompt: Annotated[int | None, _fleet("tokens in each request's prompt.", min=1, max=2**20)] = None,
    output: Annotated[int | None, _fleet("tokens in its output.", min=2, max=2**17)] = None,
    ttft: Annotated[str | None, _fleet("the limit on p99 TTFT.", metavar="TIME")] = None,
    tpot: Annotated[str | None, _fleet("the limit on mean TPOT.", metavar="TIME")] = None,
    engine: Annotated[str | None, _fleet("sglang or vllm.  [default: sglang]")] = None,
    acceptance: Annotated[
        str | None, _fleet("of each drafted token.  [default: the engine's]", metavar="SHARE")
    ] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The most that each GPU may use in all.")] = None,
    slo: Annotated[str | None, typer.Option(metavar="TIME", help="Find the least memory for this p99 TPOT.")] = None,
    quality_loss: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Allow lossy policies this rise in perplexity, or fall in accuracy."),
    ] = None,
    listed: Annotated[bool, typer.Option("--listed", help="Try only the scenario's own policies and sweep.")] = False,
    changes: shared.Changes = None,
    out: shared.Out = None,
    jobs: shared.Jobs = None,
    scheduler: shared.Scheduler = None,
    plugins: shared.Plugins = None,
    report: shared.Report = True,
    force: shared.Force = False,
) -> None:
    """Give one machine its llama.cpp command, or a fleet its pools and flags; or search a scenario's deployments."""
    kind, overrides = _kind_of_plan(invocation), _overrides(changes) if changes else {}
    limit = _quantity("--memory", memory, units.SIZES, "8 GiB")
    if kind == "one machine":
        if not model:
            raise InputError("Give a scenario to search; or --model, for one machine or with --gpus for a fleet.")
        machine = {"gpus": tuple(gpu or ()), "ram": ram, "pcie": pcie, "cores": cores, "rig": rig, "memory": limit}
        software = {"context": context, "kv_type": kv_type, "ubatch": ubatch, "backend": backend, "build": build}
        _plan_one_machine(
            presets, as_json, model=model, quant=quant, bits=bits, changes=overrides, **machine, **software
        )
        return

    from moesim.study.workers import Workers

    run = _Search(Workers(jobs or shared.cores(), scheduler), out, report, force)
    if scenario:
        tpot_p99 = _quantity("--slo", slo, units.TIMES, "20 ms")
        loss = _quantity("--quality-loss", quality_loss or "0%", units.SHARES, "1%")
        limits = {"memory": limit, "tpot_p99": tpot_p99, "quality_loss": loss}
        run.scenario(scenario, overrides, limits, listed, model, plugins or [])
        return
    if not (model and gpu and len(gpu) == 1 and gpus and prompt and output):
        needed = {"--model": model, "one --gpu": len(gpu or ()) == 1, "--gpus": gpus}
        needed |= {"--prompt": prompt, "--output": output}
        raise InputError(
            f"A fleet needs {' and '.join(name for name, given in needed.items() if not given)}, as in: "
            "--model deepseek-v3 --gpu h200-sxm --gpus 32 --prompt 4096 --output 512. "
            "For one machine with several GPUs, repeat --gpu instead."
        )
    share = acceptance and _quantity("--acceptance", acceptance, units.SHARES, "75%")
    keys = {"model.bits": bits, "presets": presets and str(presets), "engine.acceptance": share}
    overrides |= {key: value for key, value in keys.items() if value is not None}
    times = _quantity("--ttft", ttft, units.TIMES, "2 s"), _quantity("--tpot", tpot, units.TIMES, "30 ms")

    from moesim.plan.fleet.question import Question

    run.fleet(Question(model, gpu[0], gpus, prompt, output, *times, engine or "sglang", overrides), as_json)


def _kind_of_plan(invocation: typer.Context) -> str:
    """By the options that were given. One that this kind would ignore is refused."""
    sources = {each.opts[0]: invocation.get_parameter_source(each.name or "") for each in invocation.command.params}
    given = {option for option, source in sources.items() if source and source.name != "DEFAULT"}
    kind = "a scenario" if "scenario" in given else "a fleet" if given & _FLEET else "one machine"
    if stray := sorted(given - _TAKES[kind] - _ALWAYS):
        others = " or ".join(other for other, options in _TAKES.items() if stray[0] in options)
        mend = "Use --set, as with hardware.gpu=NAME or model.bits=N." if kind == "a scenario" else "Leave it out."
        raise InputError(f"A plan for {kind} does not take {stray[0]}, which is for {others}. {mend}")
    return kind


def _quantity(option: str, text: str | None, known: Mapping[str, float], example: str) -> float:
    """Infinite if it was left out."""
    with located(option):
        return inf if text is None else units.parse(text, known, example)


def _overrides(changes: list[str]) -> dict[str, Any]:
    from moesim.scenario.keys import parse_overrides  # slow to load, so only when it is needed

    return parse_overrides(changes)


def _plan_one_machine(presets: Path | None, as_json: bool, **asked: Any) -> None:
    from moesim.plan.one_machine.answer import answer
    from moesim.plan.one_machine.question import Question
    from moesim.report.plans import one_machine

    if presets:
        from moesim.scenario.own_presets import read_presets

        asked["presets"] = read_presets(presets)
    found = answer(Question(**asked))
    print(json.dumps(one_machine.as_json(found), indent=2) if as_json else "\n".join(one_machine.describe(found)))


class _Search(NamedTuple):
    """Where a plan that simulates does its runs, and where it writes."""

    workers: "Workers"
    out: Path | None
    report: bool
    force: bool

    def fleet(self, question: "Question", as_json: bool) -> None:
        from moesim.plan.fleet.search import Search
        from moesim.report.plans.fleet import Answer, plan_folder

        search = Search(question, self.workers)
        folder = hold_folder(self.out, "fleet-plan", partial(plan_folder, draw=self.report), self.force)
        with shared.progress_bar("Searching", None) as advance:
            answer = Answer(search.run(advance))
        written = answer.save(folder, self.report)
        print(json.dumps(answer.as_json(folder.path), indent=2) if as_json else "\n".join(answer.describe()))
        if not answer.plan.met:
            raise InputError(f"{answer.miss()} See {folder.path}.")
        if not as_json:
            print(f"Wrote {', '.join(written)} in {folder.path}")

    def scenario(
        self,
        path: Path,
        overrides: dict[str, Any],
        limits: dict[str, float],
        listed: bool,
        model: str | None,
        plugins: list[Path],
    ) -> None:
        from moesim.plan.scenario.planning import Planner
        from moesim.plan.scenario.search import Goal
        from moesim.report.manifest import WINNER
        from moesim.report.plans.scenario import describe_miss, describe_plan, plan_names, save_plan
        from moesim.report.publish import publish
        from moesim.scenario import load_scenario
        from moesim.study.plugins import load_plugins

        loaded, names = load_plugins(plugins), plan_names(self.report)
        needs = {"report": self.report, "options": (limits, listed, model), "names": names, "searches": True}
        folder = hold_results(self.out, f"{path.stem}-plan", load_scenario(path, overrides), self.force, **needs)
        with shared.progress_bar("Searching", None) as advance:
            plan = Planner(path, overrides, folder, self.workers, loaded, model, advance).plan(Goal(**limits), listed)
        published = publish(plan.results, folder, self.report, partial(save_plan, plan, self.report))
        if not plan.met:
            raise InputError(f"{describe_miss(plan)} See {published}.")
        print("\n".join(describe_plan(plan)))
        print(f"Wrote {folder.path / WINNER} and {published}")
