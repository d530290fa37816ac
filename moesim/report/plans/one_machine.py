"""What `moesim plan` prints for one machine, as text and as JSON."""

from collections.abc import Iterator
from math import inf
from typing import Any

from moesim.plan.one_machine.answer import Answer
from moesim.plan.one_machine.prediction import Speed
from moesim.report.text import aligned, number, printable

_PARTS = {
    "gpu": "the GPU's work on weights, and its launches",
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
    rate = f" Expect about {number(answer.speeds['tg', False].rate, 2)} tokens a second." if answer.speeds else ""
    yield _verdict(answer) + rate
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
    unknown_ram = flags.uses_cpu and not setup.machine.ram
    fits = f"It fits if {_gib(setup.ram_needed)} GiB of RAM are free" if unknown_ram else "It fits"
    if not flags.split:
        return f"{fits}, on the CPU alone."
    if whole := setup.whole_layers_in_ram:
        return f"{fits}, with all experts and {whole} of {file.layers} whole layers in RAM."
    if in_ram := round(flags.in_ram(file).sum()):
        return f"{fits}, with the experts of {in_ram} of {file.model.layers} layers in RAM."
    return f"{fits}, with every layer on the GPU."


def _speeds(answer: Answer) -> Iterator[str]:
    setup = answer.setup
    rows = [["Tokens a second (80% band)", "empty context", f"filling {setup.flags.context:,} tokens"]]
    for test, name in (("pp", f"prompt of {setup.settings.runs[0].tokens:,}"), ("tg", "generation")):
        speeds = (answer.speeds[test, full] for full in (False, True))
        rows.append([f"  {name}", *(f"{number(e.rate)} ({number(e.low, 2)} to {number(e.high, 2)})" for e in speeds)])
    yield from aligned(rows, left=(0, 1, 2))
    yield "Of machines like this, 4 in 5 should fall within the brackets."
    for test in ("tg", "pp"):
        part, share = _longest(answer.speeds[test, False])
        yield f"The bottleneck of the {_TESTS[test]} is {_PARTS[part]}: {share:.0%} of its time."
    yield ""


def _memory(answer: Answer) -> list[str]:
    rows = [["Memory (GiB)", *answer.memory._fields, "total", "room"]]
    for (name, room), *sizes in zip(_devices(answer), *answer.memory, answer.memory.total, strict=True):
        rows.append([f"  {printable(name)}", *(_gib(each, 2) for each in (*sizes, room))])
    return aligned(rows)


def _upgrades(answer: Answer) -> list[str]:
    rows = [["What would help" if answer.speeds else "What would fit", "generation", "prompt"]]
    for change, prompt, generation in answer.upgrades:
        rows.append([f"  {change}", _gain(answer, "tg", generation), _gain(answer, "pp", prompt)])
    return ["", *aligned(rows)]


def _caches(answer: Answer) -> list[str]:
    rows = [["", "hits", "generation", ""]]
    for name, options, hit_rate, rate in answer.caches:
        rows.append([f"  {name}", f"{hit_rate:.0%}", _gain(answer, "tg", rate), options])
    title = (
        "\nWith an expert cache instead. These are estimates on synthetic routing, which no measurement has checked."
    )
    return [title, *aligned(rows, left=(0, 3))]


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
