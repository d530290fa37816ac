"""`moesim plan`."""

import json
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

from moesim.cli import _shared as shared
from moesim.cli._outputs import hold_results
from moesim.errors import InputError, located


def _option(text: str, **settings: Any) -> Any:
    return typer.Option(help=f"One machine: {text}", **settings)


def _fleet(text: str, **settings: Any) -> Any:
    return typer.Option(help=f"A fleet: {text}", **settings)


def command(
    scenario: Annotated[Path | None, typer.Argument(help="A YAML file; or none, for a machine or a fleet.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A GGUF file, or any model; with a scenario, the one that measures quality.")
    ] = None,
    gpu: Annotated[list[str] | None, _option("each GPU, or none.  [default: this machine's]")] = None,
    ram: Annotated[str | None, _option("such as '64 GB DDR5-6000', or '256 GB DDR4-3200, 8 channels'.")] = None,
    quant: Annotated[str | None, _option("a quantisation, such as Q4_K_M.")] = None,
    bits: Annotated[float | None, _option("bits for every weight, instead.")] = None,
    context: Annotated[int | None, _option("tokens of KV cache.  [default: 8192]", min=1)] = None,
    kv_type: Annotated[str | None, _option("such as q8_0.  [default: f16]")] = None,
    ubatch: Annotated[int | None, _option("tokens in a micro-batch.  [default: the best]", min=1, max=2**16)] = None,
    pcie: Annotated[str | None, _option("the first GPU's slot, such as 4.0x4.")] = None,
    cores: Annotated[int | None, _option("the CPU's.", min=1, max=4096)] = None,
    backend: Annotated[str | None, _option("cuda, rocm, vulkan, metal or sycl.")] = None,
    build: Annotated[int | None, _option("llama.cpp's build number.", min=1, max=10**6)] = None,
    presets: Annotated[Path | None, _option("your own presets, such as `moesim fit` writes.")] = None,
    rig: Annotated[str | None, _option("which machine of those presets.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One machine, or a fleet: print JSON.")] = False,
    gpus: Annotated[int | None, _fleet("how many of that --gpu it has.", min=1)] = None,
    prompt: Annotated[int | None, _fleet("tokens in each request's prompt.", min=1, max=2**20)] = None,
    output: Annotated[int | None, _fleet("tokens in its output.", min=2, max=2**17)] = None,
    ttft: Annotated[str | None, _fleet("the limit on p99 TTFT.", metavar="TIME")] = None,
    tpot: Annotated[str | None, _fleet("the limit on mean TPOT.", metavar="TIME")] = None,
    engine: Annotated[str | None, _fleet("sglang or vllm.  [default: sglang]")] = None,
    acceptance: Annotated[str | None, _fleet("of each drafted token.  [default: 75%]", metavar="SHARE")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The most that each GPU may use in all.")] = None,
    slo: Annotated[str | None, typer.Option(metavar="TIME", help="Find the least memory for this p99 TPOT.")] = None,
    quality_loss: Annotated[
        str, typer.Option(metavar="SHARE", help="Allow lossy policies this rise in perplexity, or fall in accuracy.")
    ] = "0%",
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
    from moesim import units

    overrides, limits = _overrides(changes) if changes else {}, dict[str, float]()
    for option, text, name, known, example in (
        ("--memory", memory, "memory", units.SIZES, "8 GiB"),
        ("--slo", slo, "tpot_p99", units.TIMES, "20 ms"),
        ("--quality-loss", quality_loss, "quality_loss", units.SHARES, "1%"),
    ):
        with located(option):
            limits |= {name: units.parse(text, known, example)} if text else {}
    machine = {"gpus": tuple(gpu or ()), "ram": ram, "pcie": pcie, "cores": cores, "presets": presets, "rig": rig}
    software = {"quant": quant, "bits": bits, "context": context, "kv_type": kv_type, "ubatch": ubatch}
    asked: dict[str, Any] = machine | software | {"backend": backend, "build": build}
    fleet = {"gpus": gpus, "prompt": prompt, "output": output, "ttft": ttft, "tpot": tpot, "engine": engine}
    if fleet := {name: value for name, value in (fleet | {"acceptance": acceptance}).items() if value is not None}:
        from moesim.cli._fleet import plan_fleet, question_of

        others = {"a scenario": scenario, "--memory": memory, "--slo": slo, "--listed": listed, "--plugin": plugins}
        question = question_of(model, fleet, asked, others | {"--quality-loss": limits.get("quality_loss")}, overrides)
        plan_fleet(question, jobs or shared.CORES, scheduler, out, as_json, report, force)
        return
    if scenario is None:
        if not model or slo or limits.get("quality_loss") or out:
            raise InputError("Give a scenario to search; or, for one machine, --model with no --slo or --out.")
        _one_machine(model, as_json, memory=limits.get("memory", inf), changes=overrides, **asked)
        return
    if as_json or any(asked.values()):
        raise InputError(
            "That option is for one machine. With a scenario, use --set with hardware.gpu=NAME, model.bits=N or "
            "workload.prompt_tokens=N."
        )

    from moesim.plan.scenario.planning import Planner
    from moesim.plan.scenario.search import Goal
    from moesim.report.plans.scenario import WINNER, describe_miss, describe_plan, plan_names, save_plan
    from moesim.report.publish import publish
    from moesim.scenario import load_scenario
    from moesim.study.plugins import load_plugins
    from moesim.study.workers import Workers

    loaded, workers = load_plugins(plugins or []), Workers(jobs or shared.CORES, scheduler)
    needs = {"report": report, "options": (limits, listed, model), "names": plan_names(report), "searches": True}
    folder = hold_results(out, f"{scenario.stem}-plan", load_scenario(scenario, overrides), force, **needs)
    with shared.progress_bar("Searching", None) as advance:
        plan = Planner(scenario, overrides, folder, workers, loaded, model, advance).plan(Goal(**limits), listed)
    published = publish(plan.results, folder, report, partial(save_plan, plan, report))
    if not plan.met:
        raise InputError(f"{describe_miss(plan)} See {published}.")
    print("\n".join(describe_plan(plan)))
    print(f"Wrote {folder.path / WINNER} and {published}")


def _overrides(changes: list[str]) -> dict[str, Any]:
    from moesim.scenario.keys import parse_overrides  # slow to load, so only when it is needed

    return parse_overrides(changes)


def _one_machine(model: str, as_json: bool, presets: Path | None, **asked: Any) -> None:
    from moesim.plan.one_machine.answer import answer
    from moesim.plan.one_machine.question import Question
    from moesim.report.plans import one_machine

    if presets:
        from moesim.scenario.own_presets import read_presets

        asked["presets"] = read_presets(presets)
    found = answer(Question(model, **asked))
    print(json.dumps(one_machine.as_json(found), indent=2) if as_json else "\n".join(one_machine.describe(found)))
