"""Where a model comes from: a preset, a `config.json`, a checkpoint's folder, a GGUF file or a Hugging Face id."""

import json
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from moesim.errors import InputError, located, suggest
from moesim.system.readers.families import outline, read_config
from moesim.system.readers.safetensors_headers import Stored, measure, read_folder, stored
from moesim.system.spec import presets

MAX_CONFIG_BYTES = 32_000_000  # one that lists each expert's format takes a few MB
_CONFIG, _FORMATS = "config.json", "hf_quant_config.json"


def preset_fields(name: str) -> dict[str, Any] | None:
    """The fields of the preset with that name or Hugging Face id, if there is one."""
    for preset, entry in presets("models").items():
        if name.lower() in (preset, entry["id"].lower(), entry["id"].lower().split("/")[1]):
            return {"name": preset, **deepcopy(_read_preset(preset))}
    return None


@cache
def _read_preset(name: str) -> dict[str, Any]:
    """A sweep asks again for each of its runs."""
    return read_config(presets("models")[name]["config"])


def model_fields(name: str, folder: Path) -> dict[str, Any]:
    """The fields of the model that `name` stands for. A path is relative to `folder`."""
    path = folder / Path(name).expanduser()
    if path.is_file() or (path / _CONFIG).is_file():
        with located(name):
            return {
                "name": name,
                **(_from_file(path) if path.is_file() else _from_config(path / _CONFIG, read_folder(path))),
            }
    if fields := preset_fields(name):
        return fields
    if path.is_dir():
        example = min((each.name for each in path.glob("*.gguf")), default="")
        raise InputError(
            f"{name} has no {_CONFIG}." + (f" Name a file in it, such as {Path(name, example)}." if example else "")
        )
    if name.lower().endswith((".json", ".gguf")) or name.startswith((".", "/", "~")):
        raise InputError(f"There is no file or folder at {path}.")
    if name.count("/") != 1:
        raise InputError(f"'{name}' is not a preset, a file or a Hugging Face id. {suggest(name, presets('models'))}")
    config, tensors = _download(name)
    with located(name):
        return {"name": name, **_from_config(config, tensors)}


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"


def _from_file(path: Path) -> dict[str, Any]:
    if is_gguf(path):
        from moesim.system.readers.gguf_header import read_header  # the gguf package is slow to load
        from moesim.system.readers.gguf_model import read_gguf

        return read_gguf(*read_header(path))
    if path.suffix == ".safetensors":
        raise InputError(f"weights alone do not describe a model. Name the folder that has them and its {_CONFIG}.")
    return _from_config(path, {})


def _from_config(path: Path, tensors: dict[str, Stored]) -> dict[str, Any]:
    beside = path.with_name(_FORMATS)
    formats = _read_json(beside) if path.name == _CONFIG and beside.is_file() else {}
    model = outline(_read_json(path), formats, measured=bool(tensors))
    if tensors:
        measure(model, tensors)
    return model.assemble()


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path.name} is past the limit of {MAX_CONFIG_BYTES:,} bytes. Give the model's {_CONFIG}.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not JSON ({error}). Give the model's own file.") from error


def _download(repository: str) -> tuple[Path, dict[str, Stored]]:
    """The config, with any list of formats beside it, and the weights' headers if the hub has and serves them."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    try:
        config = Path(hub.hf_hub_download(repository, _CONFIG))
        with suppress(EntryNotFoundError):
            hub.hf_hub_download(repository, _FORMATS)
    except Exception as error:  # the hub client's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"Cannot get the config of '{repository}': {cause} Give a local {_CONFIG}.") from error
    tensors = read_folder(config.parent)
    with suppress(Exception):  # offline, or with weights in another format, the config sizes it
        files = [] if tensors else hub.get_safetensors_metadata(repository).files_metadata.values()
        tensors |= {
            name: stored(t.dtype, t.shape, t.data_offsets) for file in files for name, t in file.tensors.items()
        }
    return config, tensors
