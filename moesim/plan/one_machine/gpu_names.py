"""GPUs as drivers and their owners name them: `NVIDIA GeForce RTX 4070 Ti SUPER`, `2x 3090 + 4060ti 8G`."""

import re

from moesim.errors import InputError, suggest
from moesim.system.hardware import Gpu
from moesim.system.spec import Presets, presets

_SPELLINGS = {
    r"(\d)\s*g(?:i?b)?\b": r"\1gb",
    r"macbook pro": "",
    r".*(?:ryzen ai max|8060s|gfx1151).*": "strix halo",
    r"mobile|notebook|(?<=[2-5]0[5-9]0)m\b": " laptop",
    r"(?:(?<=0[5-9]0)|(?<=ti)) ?s\b": " super",
    r"ryzen.*(?=radeon)": "",  # a processor's name ends with that of its GPU
    r"\br9700\b": "ai pro r9700",
    r"\bgb10\b": "dgx spark",
    r"(?<=\d{4})(?=ti|xt)|(?<=[rg]tx)(?=\d)|(?<=\brx)(?=\d)|(?<=\bm\d)(?=[a-z])": " ",
}
_BRANDS = {"rtx", "gtx", "rx", "radeon", "arc", "jetson", "sxm"}  # words of a preset's name that may be left out
_DETAILS = {"pcie", "6gb", "16gb"}  # and these, if the name is then no other GPU's
_VARIANTS = {"ti", "super", "laptop", "xt", "xtx", "gre", "max", "pro", "ultra", "ada", "nvl"}
_COUNTED = re.compile(r"(?i)([1-9]\d?) ?[x×*] ?(.+)|(.+?) ?(?:(?<![a-z])x|[×*]) ?([2-8])")
_SMALL_MAC = 32 * 2**30  # up to this much RAM, Metal may take two thirds of it, and above, three quarters


def find_gpus(names: str, own: Presets | None = None) -> list[Gpu]:
    """`none`, or names with + between. Each may have a count."""
    if names.strip().lower() in ("none", "cpu"):
        return []
    gpus = []
    for name in map(str.strip, re.split(r"(?i)(?<!max)\+|,(?! *\d+ *g)| and ", names)):
        match = _COUNTED.fullmatch(name)
        gpus += [find_gpu(match[2] or match[3], own)] * int(match[1] or match[4]) if match else [find_gpu(name, own)]
    return gpus


def find_gpu(name: str, own: Presets | None = None) -> Gpu:
    """A size in the name is its memory."""
    known, text = [*presets("gpus"), *(own or {}).get("gpus", {})], name.lower()
    if text in known:
        return Gpu.model_validate(name, context=own)
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    words = _words(text)
    variants = [each for each in known if words & _VARIANTS <= _words(each)]
    alike = [each for each in variants if _words(each) - _BRANDS <= words]
    alike = alike or [each for each in variants if _words(each) - _BRANDS - _DETAILS <= words]
    if not alike:
        mend = suggest(re.sub(r".*(?=[rg]tx)", "", text), known)
        raise InputError(f"There is no GPU preset for '{name}'. {mend} Or write its data sheet in --presets.")
    if len(re.findall(r"\b\d{3}0\b", text)) > 1:
        raise InputError(f"'{name}' names several GPUs. Put + between them.")
    gpu = Gpu.model_validate(max(alike, key=len), context=own)
    size = re.search(r"\b([1-9]\d{0,2}) *g(?:i?b)?\b", name.lower())
    return with_memory(gpu, int(size[1]) * 2**30) if size else gpu


def with_memory(gpu: Gpu, memory: int) -> Gpu:
    if gpu.name == "m4-max" and memory > gpu.memory:  # the smaller chip is sold with only one size
        gpu = Gpu.model_validate("m4-max-40-core")
    if gpu.backend == "metal" and memory != gpu.memory:
        gpu = gpu.model_copy(update={"usable": 0.66 if memory <= _SMALL_MAC else 0.75})
    return gpu.model_copy(update={"memory": memory})


def dedicated(names: list[str]) -> list[str]:
    """Of GPUs as a driver names them. llama.cpp uses an integrated one only if there is no other."""
    return [name for name in names if not re.search(r"(?i)(?<!\d )graphics|\b\d{3}M\b", name)] or names


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text))
