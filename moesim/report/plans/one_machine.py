"""What `moesim plan` prints for one machine, as text and as JSON."""

from collections.abc import Iterator
from math import inf
from typing import Any

from moesim.plan.one_machine.answer import Answer
from moesim.plan.one_machine.prediction import Speed
from moesim.report.text import number, printable

_PARTS = {
    "gpu": "the GPU's work on weights",
    "attention": "attention on the GPU",
    "cpu": "the CPU's work on weights in RAM",
    "cpu_attention": "attention on the CPU",
    "link": "copying weights to the GPU",
}
_TESTS = {"pp": "prompt", "tg": "generation"}


def describe(answer: Answer) -> Iterator[str]:
    setup = answer.setup
    file, machine = setup.file, setup.machine
    cards = " and ".join(f"{gpu.name} ({_gib(gpu.memory, 0)} GiB)" for gpu in machine.gpus)
    gpus = f"{cards} with {machine.backend.name}" if cards else "the CPU"
    measured = f", measured as '{machine.rig.name}'" if machine.rig else ""
    yield printable(f"{file.model.name}, {file.quant}, {_gib(file.size)} GiB, on {gpus}{measured}")
    yield _verdict(answer)
    yield f"\n{printable(answer.command)}\n"
    yield from _speeds(answer) if answer.speeds else ()
    yield from _memory(answer)
    yield from _upgrades(answer) if answer.upgrades else ()
    yield from _caches(answer) if answer.caches else ()
    yield from ("\n" * (not index) + f"note: {printable(note)}" for index, note in enumerate(answer.notes))


def as_json(answer: Answer) -> dict[str, Any]:
    """A speed is null if the model would page from disk."""
    setup, flags, speeds = answer.setup, answer.setup.flags, dict[str, float | None]()
    for prefix, test in (("prompt_", "pp"), ("", "tg")):
        for where, full in (("", False), ("full_", True)):
            speed = answer.speeds.get((test, full))
            ends = {"": "rate", "low_": "low", "high_": "high"}
            speeds |= {f"{end}{where}{prefix}tokens_per_s": getattr(speed, each, None) for end, each in ends.items()}
    return {
        "fits": setup.fits,
        "command": answer.command,
        **speeds,
        "gpu_bytes": round(answer.memory.total[:-1].sum()),
        "ram_bytes": round(answer.memory.total[-1]),
        "memory": [
            {"device": name, **{part: round(each[place]) for part, each in answer.memory._asdict().items()}}
            | {"room": None if room == inf else round(room)}
            for place, (name, room) in enumerate(_devices(answer))
        ],
        "file_bytes": round(setup.file.size),
        "estimated": not setup.file.path,
        **{"context": flags.context, "prompt_tokens": setup.settings.runs[0].tokens, "ubatch": flags.ubatch},
        **{"n_cpu_moe": flags.cpu_moe, "n_gpu_layers": flags.gpu_layers * bool(flags.split)},
        "bottleneck": {_TESTS[test]: _longest(each)[0] for (test, full), each in answer.speeds.items() if not full},
        "upgrades": [
            {"change": change, "prompt_tokens_per_s": prompt, "tokens_per_s": generation}
            for change, prompt, generation in answer.upgrades
        ],
        "caches": [each._asdict() for each in answer.caches],
        "notes": answer.notes,
    }


def _verdict(answer: Answer) -> str:
    setup = answer.setup
    file, flags = setup.file, setup.flags
    if not setup.fits:
        return (
            f"It does not fit: it needs {_gib(setup.ram_needed)} GiB of RAM, and the system leaves "
            f"{_gib(setup.ram_room)}. It will page from disk, at a speed that moesim cannot predict."
        )
    fits = (
        "It fits"
        if setup.machine.ram or not (flags.cpu_moe or not flags.split)
        else f"It fits if {_gib(setup.ram_needed)} GiB of RAM are free"
    )
    if not flags.split:
        return f"{fits}, on the CPU alone."
    if flags.gpu_layers <= file.layers:
        return (
            f"{fits}, with all experts and {(flags.devices(file)[:-1] < 0).sum()} of {file.layers} whole layers in RAM."
        )
    in_ram = round(flags.in_ram(file).sum())
    return f"{fits}, with " + (
        f"the experts of {in_ram} of {file.model.layers} layers in RAM." if in_ram else "every layer on the GPU."
    )


def _speeds(answer: Answer) -> Iterator[str]:
    setup = answer.setup
    yield f"{'Tokens a second (80% band)':<30}{'empty context':<26}filling {setup.flags.context:,} tokens"
    for test, name in (("pp", f"prompt of {setup.settings.runs[0].tokens:,}"), ("tg", "generation")):
        speeds = (answer.speeds[test, full] for full in (False, True))
        cells = [f"{number(each.rate)} ({number(each.low, 2)} to {number(each.high, 2)})" for each in speeds]
        yield f"  {name:<28}{cells[0]:<26}{cells[1]}"
    for test in ("tg", "pp"):
        part, share = _longest(answer.speeds[test, False])
        yield f"The bottleneck of the {_TESTS[test]} is {_PARTS[part]}: {share:.0%} of its time."
    yield ""


def _memory(answer: Answer) -> Iterator[str]:
    yield f"{'Memory (GiB)':<24}" + "".join(f"{name:>9}" for name in (*answer.memory._fields, "total", "room"))
    for place, (name, room) in enumerate(_devices(answer)):
        sizes = (*(each[place] for each in answer.memory), answer.memory.total[place], room)
        yield f"  {printable(name):<22}" + "".join(f"{_gib(each, 2):>9}" for each in sizes)


def _upgrades(answer: Answer) -> Iterator[str]:
    width = max(len(each.change) for each in answer.upgrades) + 2
    yield f"\n{'What would help' if answer.speeds else 'What would fit':<{width + 2}}{'generation':>14}{'prompt':>14}"
    for change, prompt, generation in answer.upgrades:
        yield f"  {change:<{width}}{_gain(answer, 'tg', generation):>14}{_gain(answer, 'pp', prompt):>14}"


def _caches(answer: Answer) -> Iterator[str]:
    yield "\nApart from that command: estimates on synthetic routing, which no measurement has checked"
    yield f"{'':<44}{'hits':>4}{'generation':>14}"
    for name, options, hit_rate, rate in answer.caches:
        yield f"  {name:<42}{hit_rate:>4.0%}{_gain(answer, 'tg', rate):>14}  {options}"


def _devices(answer: Answer) -> list[tuple[str, float]]:
    """Each one's name and room. An integrated GPU takes its part out of the RAM's."""
    setup = answer.setup
    gpus = [(gpu.name, room) for gpu, room in zip(setup.machine.gpus, setup.settings.room(setup.machine), strict=True)]
    return [*gpus[: len(setup.flags.split)], ("RAM", max(setup.ram_room - setup.ram_needed + setup.used[-1], 0))]


def _longest(speed: Speed) -> tuple[str, float]:
    part, seconds = max(speed.times._asdict().items(), key=lambda each: each[1])
    return part, seconds / sum(speed.times)


def _gain(answer: Answer, test: str, rate: float) -> str:
    return number(rate) + (f"{rate / answer.speeds[test, False].rate - 1:>+7.0%}" if answer.speeds else "")


def _gib(size: float, decimals: int = 1) -> str:
    return "–" if size == inf else f"{size / 2**30:,.{decimals}f}"
