"""Reading a training config: YAML, as for a scenario."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from moesim.errors import InputError, suggest
from moesim.models.bayes.config import AdapterConfig, Config, ImageConfig, TokenConfig
from moesim.scenario.document import Place, read_document
from moesim.scenario.keys import with_key
from moesim.scenario.messages import explain

# With the kind settled first, a message names only the keys of that kind.
_KINDS = {
    kind: create_model("Config", __base__=Config, model=(section, ...))
    for kind, section in (("image", ImageConfig), ("token", TokenConfig), ("adapter", AdapterConfig))
}


def load_config(path: Path, overrides: dict[str, Any]) -> Config:
    """`overrides` has dotted keys. A path among them starts from the working folder."""
    document = read_document(path)

    def refuse(place: Place, message: str) -> InputError:
        key = ".".join(map(str, place))
        return InputError(
            f"--set {key}: {message}" if key in overrides else f"{document.where(place)}: {key}: {message}"
        )

    written = document.value
    for key, value in overrides.items():
        written = with_key(written, tuple(key.split(".")), value)
    model = written.get("model") if isinstance(written, dict) else None
    if not isinstance(model, dict) or "kind" not in model:
        raise InputError(f"{path} is not a training config, which has `model: {{kind: token}}` or `{{kind: image}}`.")
    if str(model["kind"]) not in _KINDS:
        raise refuse(("model", "kind"), f"There is no kind '{model['kind']}'. {suggest(model['kind'], _KINDS)}")
    root = _KINDS[model["kind"]]
    try:
        config = root.model_validate(written)
    except ValidationError as error:
        raise refuse(*explain(error, root, written)) from error
    return config.with_paths(lambda key, to: str((Path() if key in overrides else path.parent) / Path(to).expanduser()))
