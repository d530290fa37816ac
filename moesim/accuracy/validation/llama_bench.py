"""What `llama-bench` prints, as rows of llama.cpp's runs (`tools/llama-bench/llama-bench.cpp`)."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from moesim import units
from moesim.errors import InputError, located
from moesim.plan.one_machine.gpu_names import dedicated
from moesim.plan.one_machine.machine import backend_name
from moesim.plan.one_machine.quants import find_quant
from moesim.system.model import load_model
from moesim.system.readers.sources import is_gguf
from moesim.system.spec import presets
from moesim.tables import Column, key, read_table
from moesim.text import json_objects

Record = dict[str, Any]  # under the names of its JSON
_HEADER = re.compile(r"(?m)^[ \t]*\|? *model *\|.*\| *t/s *\|?\s*$")
_SHORT = {
    **{"model": "model_type", "backend": "backends", "ngl": "n_gpu_layers", "threads": "n_threads", "dev": "devices"},
    **{"sm": "split_mode", "ts": "tensor_split", "ot": "tensor_buft_overrides", "t/s": "avg_ts"},
    **{"nkvo": "no_kv_offload", "nopo": "no_op_offload", "fitt": "fit_target", "fa": "flash_attn"},
}
_OTHERS = ("model_filename", "model_size", "model_n_params", "cpu_info", "gpu_info", "build_number", "main_gpu")
_FIELDS = (
    *_SHORT.values(),
    *_OTHERS,
    "n_cpu_moe",
    "n_batch",
    "n_ubatch",
    "type_k",
    "type_v",
    "n_prompt",
    "n_gen",
    "n_depth",
)
_DEVICE = re.compile(r"\s*(?:Device (\d+): (.*?), \w|ggml_vulkan: (\d+) = (.*?) \||ggml_metal.*GPU name:()\s*(.*))")
_HAS_EXPERTS = r"(?i)moe|\d[x.]A?\d+(\.\d+)?[BE]|\bA\d|gpt-oss|deepseek|llama4|dbrx|grok|arctic|minimax|kimi|next|jamba"
_ARCHITECTURES = {"mixtral": "llama", "kimik2": "deepseek2"}  # where they do not begin as the family's name does
_UNLISTED = "?"  # in place of GPUs whose names were left out of a table
_FLASH_FROM = 9600  # about the build in which flash attention became its default
_PARAMS = 0.04  # the most by which a file's count differs from its preset's, as it does with a draft layer


def is_llama_bench(text: str) -> bool:
    return bool(_HEADER.search(text) or re.search(r"(?i)avg[_ ]ts\b", text))


def read_llama_bench(path: Path, text: str, given: Mapping[str, Any]) -> pd.DataFrame:
    """`given` holds columns that the user states, so that the output need not."""
    records = dict(_markdown(text)) if _HEADER.search(text) else dict(json_objects(text)) or _csv(path)
    rows = {}
    for line, record in records.items():
        if record.get("avg_ts") not in (None, "", "avg_ts"):  # a log's line, or the header of another run
            with located(f"{path}, line {line}"):
                rows[line] = _row({name: str(each) for name, each in record.items() if each != ""}, path.parent, given)
    if not rows:
        raise InputError(f"{path}: llama-bench finished no test in it. Give the output of a run that ended.")
    table = pd.DataFrame.from_dict(rows, orient="index")
    if (table["unmodelled"] != "").all():
        raise InputError(f"{path}: {table['unmodelled'].iloc[0]}")
    return table.loc[:, (table != "").any()]


def _csv(path: Path) -> dict[int, Record]:
    return read_table(path, {name: Column(str, optional=True) for name in _FIELDS}).to_dict("index")


def _markdown(text: str) -> Iterator[tuple[int, Record]]:
    """Each table takes the devices that were last listed above it, and the first build below it."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text).replace("\xa0", " ")  # a terminal's colours; a web page's spaces
    lines, names, devices = text.split("\n"), list[str](), dict[str, str]()
    for number, line in enumerate(lines, 1):
        cells = line.strip().strip("|").split("|")
        if device := _DEVICE.match(line):
            index, name = (each for each in device.groups() if each is not None)
            devices = (devices if index.strip("0") else {}) | {index: name}
        elif "No devices found" in line:
            devices = {"": ""}
        elif _HEADER.match(line):
            names = [_SHORT.get(cell.strip(), cell.strip()) for cell in cells]
            build = next(filter(None, (re.match(r"\s*build: \w+ \((\d+)\)", each) for each in lines[number:])), None)
        elif names and len(cells) >= len(names) and re.match(r"\s*(pp|tg) ?\d", cells[-2]):
            record: Record = dict(zip(names, _rejoined(cells, names), strict=True))
            record["gpu_info"] = ", ".join(devices.values()) if devices else _UNLISTED * _has_gpu(record)
            yield number, record | _spelled_out(record) | {"build_number": build[1] if build else ""}


def _rejoined(cells: list[str], names: list[str]) -> list[str]:
    """A pattern of `-ot` may hold the bars that also part the cells."""
    first = names.index("tensor_buft_overrides") if "tensor_buft_overrides" in names else 0
    end = first + 1 + len(cells) - len(names)
    return [cell.strip() for cell in (*cells[:first], "|".join(cells[first:end]).replace("\\|", "|"), *cells[end:])]


def _spelled_out(record: Record) -> Record:
    counts = dict(re.findall(r"(pp|tg|d) ?(\d+)", record.get("test", "")))
    return {
        **{"n_prompt": counts.get("pp", 0), "n_gen": counts.get("tg", 0), "n_depth": counts.get("d", 0)},
        "avg_ts": re.split(r"[^\d.,]", record["avg_ts"])[0],
        "model_size": units.size(record["size"]) if "size" in record else "",
        "model_n_params": units.parse(record["params"], {"M": 1e6, "B": 1e9}, "30.53 B") if "params" in record else "",
    }


def _row(record: Mapping[str, str], folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    def number(name: str, default: float = 0) -> float:
        cell = record.get(name, str(default)).lower().replace(",", ".").replace("true", "1").replace("false", "0")
        if not re.fullmatch(r"-?\d{1,20}(\.\d+)?(e[-+]?\d\d?)?", cell):
            raise InputError(f"'{record[name][:40]}' in '{name}' is not a number.")
        return float(cell)

    kind, prompt, generated = record.get("model_type", ""), number("n_prompt"), number("n_gen")
    filename = Path(record.get("model_filename", "").replace("\\", "/"))
    file = next((each for each in (filename, folder / filename, folder / filename.name) if is_gguf(each)), None)
    model = given.get("model") or (str(file) if file else _preset(kind, number("model_n_params")))
    gpus, mode = _gpus(record), record.get("split_mode", "layer")
    if gpus == [_UNLISTED] and "gpu" not in given:
        raise InputError("the table does not name its GPU. Add --set gpu=NAME, or --set gpu=none if it ran on the CPU.")
    gpus = gpus[int(number("main_gpu")) :][:1] if mode == "none" else gpus
    flags = {
        f"--split-mode {mode}": len(gpus) > 1 and mode != "layer",
        "--no-kv-offload": gpus and number("no_kv_offload"),
        "--fit-target": number("fit_target"),
        "a prompt and a generation in one test": prompt and generated,
    }
    unmodelled = next((f"It ran with {flag}, which moesim does not model." for flag, used in flags.items() if used), "")
    quant = find_quant(filename.stem) or find_quant(re.sub(r"_K - ([SML])\w+", r"_K_\1", kind))
    return {
        "gpu": " + ".join(gpus) or "none",
        "backend": record.get("backends", ""),
        "cpu": record.get("cpu_info", ""),
        "cores": int(number("n_threads")) or "",
        "model": model or kind,
        "quant": quant.name if quant else "",
        "file_gib": round(number("model_size") / 2**30, 6) or "",
        "n_gpu_layers": int(number("n_gpu_layers", -1)),
        "n_cpu_moe": record.get("n_cpu_moe", "0"),
        "override_tensor": re.sub("^none$", "", record.get("tensor_buft_overrides", "")),
        "tensor_split": record.get("tensor_split", "") if len(gpus) > 1 else "",
        "no_op_offload": int(number("no_op_offload")) or "",
        "ubatch": int(min(number("n_ubatch", 512), number("n_batch", 2048))),
        "flash_attention": record.get("flash_attn", "0" if 0 < number("build_number") < _FLASH_FROM else "1"),
        "kv_type": "/".join(dict.fromkeys(record.get(each, "f16") for each in ("type_k", "type_v"))),
        "test": "pp" if prompt else "tg",
        "tokens": int(prompt or generated),
        "depth": int(number("n_depth")),
        "build": record.get("build_number", ""),
        "unmodelled": unmodelled if model else _no_model(kind),
        "measured_tokens_per_s": number("avg_ts"),
    }


def _has_gpu(record: Mapping[str, str]) -> bool:
    return bool(backend_name(record.get("backends", ""))) and record.get("devices") != "none"


def _gpus(record: Mapping[str, str]) -> list[str]:
    names = [name for name in record.get("gpu_info", "").split(", ") if name]
    if (devices := record.get("devices", "auto")) != "auto" and names != [_UNLISTED]:
        return [names[int(index)] for index in re.findall(r"\d+", devices) if int(index) < len(names)]
    return dedicated(names)


@cache
def _preset(kind: str, params: float) -> str:
    """The one of that architecture that is nearest in parameters, if any is near."""
    sizes = {}
    for name, entry in presets("models").items():
        family = key(entry["config"]["model_type"])
        if _ARCHITECTURES.get(family, family)[:5] == key(kind)[:5] and re.search(_HAS_EXPERTS, kind):
            sizes[name] = abs(params / load_model(name).total_params - 1)
    return min((name for name in sizes if sizes[name] < _PARAMS), key=sizes.__getitem__, default="")


def _no_model(kind: str) -> str:
    if re.search(_HAS_EXPERTS, kind):
        return (
            f"No preset is like '{kind}', and its file is not here. Add --set model=FILE, with its GGUF or config.json."
        )
    return f"'{kind}' is a dense model, and moesim models only those with experts. If it has any, add --set model=FILE."
