"""One plain sentence for what pydantic found wrong."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from moesim.errors import suggest
from moesim.policies.registry import find, options_of
from moesim.scenario.document import Place

_WANTED = {
    "model_type": "a mapping of keys to values, with a space after each colon",
    "dict_type": "a mapping of keys to values, with a space after each colon",
    "list_type": "a list, such as [a, b]",
    "int_parsing": "a whole number, such as 8",
    "int_from_float": "a whole number, such as 8",
    "float_parsing": "a plain number, such as 0.1",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text, in quotes if need be",
}
_NO_OPTIONS = "This policy has no options. In one of your own, an option needs a type, as in `count: int = 2`."


def explain(error: ValidationError, root: type[BaseModel], given: Any) -> tuple[Place, str]:
    """The place and the cause of one fault. A misspelt key comes first, since it also leaves a key missing."""
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place, kind = fault["loc"], fault["type"]
    if kind == "extra_forbidden":
        if place[0] == "workload" and str(place[-1]).startswith("batch"):
            return place, "There is no such key. Did you mean 'concurrency', the requests in flight?"
        valid = _keys_at(root, place[:-1], given)
        return place, f"There is no such key. {suggest(place[-1], valid) if valid else _NO_OPTIONS}"
    if kind == "missing":
        return place, "This key is missing. Add it."
    if kind == "value_error":
        return place, str(fault["ctx"]["error"])
    wanted = f"It must be {_WANTED[kind]}" if kind in _WANTED else fault["msg"].replace("Input should", "It must")
    return place, f"{str(fault['input'])[:60]!r} will not do. {wanted}."


def _keys_at(model: Any, place: Place, given: Any) -> list[str]:
    if place[:1] == ("policies",) and len(place) == 3:
        name = given["policies"][place[1]][place[2]]["name"]
        return list(options_of(find(str(place[2]), "file" if name.endswith(".json") else name)).model_fields)
    for part in place:
        if part in model.model_fields:
            hints = [model.model_fields[str(part)].annotation]
            model = next(each for each in (*hints, *get_args(hints[0])) if hasattr(each, "model_fields"))
    return list(model.model_fields)
