"""`moesim plan` for a fleet."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from moesim import units
from moesim.cli import _shared as shared
from moesim.cli._outputs import hold_folder
from moesim.errors import InputError, Taken, located
from moesim.folder import Folder
from moesim.plan.fleet.question import Question
from moesim.plan.fleet.search import Search
from moesim.report.plans.fleet import DRAWN, NAMES, Answer
from moesim.study.workers import Workers

_QUANTITIES = {"ttft": (units.TIMES, "2 s"), "tpot": (units.TIMES, "30 ms"), "acceptance": (units.SHARES, "75%")}


def question_of(
    model: str | None, fleet: dict[str, Any], machine: dict[str, Any], others: dict[str, Any], changes: dict[str, Any]
) -> Question:
    """From a fleet's options. Of one `machine`'s it takes the GPU, bits and presets, and none of the `others`."""
    gpu, changes = machine.pop("gpus"), dict(changes)
    for key, value in (("model.bits", machine.pop("bits")), ("presets", machine.pop("presets"))):
        changes |= {key: str(value) if isinstance(value, Path) else value} if value else {}
    others = others | {f"--{name.replace('_', '-')}": value for name, value in machine.items()}
    if stray := [name for name, value in others.items() if value]:
        raise InputError(f"--{next(iter(fleet))} plans a fleet, which does not take {stray[0]}. Leave one of them out.")
    if not model or len(gpu) != 1 or not fleet.keys() >= {"gpus", "prompt", "output"}:
        raise InputError(
            "A fleet needs all of: --model deepseek-v3 --gpu h200-sxm --gpus 32 --prompt 4096 --output 512. "
            "For one machine with several GPUs, repeat --gpu instead."
        )
    for name in fleet.keys() & _QUANTITIES:
        with located(f"--{name}"):
            fleet[name] = units.parse(fleet[name], *_QUANTITIES[name])
    return Question(model, gpu[0], changes=changes, **fleet)


def plan_fleet(
    question: Question, jobs: int, scheduler: str | None, out: Path | None, as_json: bool, draw: bool, force: bool
) -> None:
    search = Search(question, Workers(jobs, scheduler).do)
    folder = hold_folder(out, "fleet-plan", partial(_opened, names=NAMES + DRAWN * draw), force)
    with shared.progress_bar("Searching", None) as advance:
        answer = Answer(search.run(advance))
    with folder.staging() as stage:
        answer.save(stage, folder.path, draw)
        written = sorted(path.name for path in stage.iterdir())
    folder.remove(name for name in folder.names if name not in written)
    print(json.dumps(answer.as_json(folder.path), indent=2) if as_json else "\n".join(answer.describe()))
    if not answer.plan.met:
        raise InputError(f"{answer.miss()} See {folder.path}.")
    if not as_json:
        print(f"Wrote {', '.join(written)} in {folder.path}")


@contextmanager
def _opened(path: Path, force: bool, names: tuple[str, ...]) -> Iterator[Folder]:
    with Folder.open(path, "fleet", lambda _: ()) as folder:
        if any(map(folder.holds, folder.names)) and not force:
            raise Taken(f"{path} already holds a plan. Choose another folder, or add --force to replace it.")
        folder.require(names)
        yield folder
