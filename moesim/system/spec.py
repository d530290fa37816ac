"""The base of everything that a scenario spells out: frozen, strict about keys, with units and presets."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, ClassVar

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from moesim import units
from moesim.errors import InputError, suggest


def _quantity(read: Callable[[object], float], unit: str, example: str) -> tuple[Any, ...]:
    """Reads text with a unit, and writes text that reads back exactly."""
    return (
        BeforeValidator(read),
        PlainSerializer(lambda value: f"{value!r} {unit}"),
        WithJsonSchema({"type": "string", "examples": [example]}),
    )


def _positive(known: Mapping[str, float], example: str) -> Callable[[object], float]:
    def read(value: object) -> float:
        if quantity := units.parse(value, known, example):
            return quantity
        raise InputError(f"'{value}' must be more than zero.")

    return read


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise InputError(f"'{str(value).lower()}' is not a number.")
    return value


_SIZE = _quantity(units.size, "B", "24 GiB")
_TIME = _quantity(units.seconds, "s", "5 us")
_RATE = _quantity(_positive(units.RATES, "25 GB/s"), "B/s", "25 GB/s")
_FLOPS = _quantity(_positive(units.FLOPS, "165 TFLOP/s"), "FLOP/s", "165 TFLOP/s")
_FREQUENCY = _quantity(_positive(units.FREQUENCIES, "20/s"), "/s", "20/s")
Size = Annotated[int, _SIZE[0], _SIZE[1], _SIZE[2]]
Time = Annotated[float, _TIME[0], _TIME[1], _TIME[2]]
Rate = Annotated[float, _RATE[0], _RATE[1], _RATE[2]]
Flops = Annotated[float, _FLOPS[0], _FLOPS[1], _FLOPS[2]]
Frequency = Annotated[float, _FREQUENCY[0], _FREQUENCY[1], _FREQUENCY[2]]
Whole = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(ge=0)]
Presets = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by kind and name: what a user lays over the built-in ones


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Preset(Spec):
    """Written in full, as the name of a preset, or as `{preset: NAME, ...}` with changes.

    The context of validation, if any, is the user's own `Presets`.
    """

    presets_file: ClassVar[str]

    name: str = ""
    source: str = Field("", description="Where the figures come from")

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str | int):  # YAML reads `gpu: 4090` as a number
            value = {"preset": value}
        if not isinstance(value, dict) or "preset" not in value:
            return value
        changes = dict(value)
        name, known = str(changes.pop("preset")).lower(), presets(cls.presets_file)
        own = (info.context or {}).get(cls.presets_file, {})
        if name not in known and name not in own:
            mend = f"Write {{bandwidth: {value['preset']}}}." if name.endswith("/s") else suggest(name, {*known, *own})
            raise InputError(f"There is no preset '{value['preset']}'. {mend}")
        return merge(merge({"name": name, **known.get(name, {})}, own.get(name, {})), changes)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = handler(core_schema)
        spelled_out = handler.resolve_ref_schema(schema)
        if "properties" in spelled_out:
            names = {"enum": list(presets(cls.presets_file))}
            spelled_out["properties"]["preset"] = names
            spelled_out.pop("required", None)  # a preset may supply them
            mapping = dict(spelled_out)
            spelled_out.clear()
            spelled_out["anyOf"] = [names, {"type": "string"}, mapping]
        return schema


@cache
def presets(kind: str) -> dict[str, dict[str, Any]]:
    """The presets of one kind, by name."""
    text = files("moesim.system").joinpath("presets", f"{kind}.yaml").read_text(encoding="utf-8")
    return yaml.load(text, yaml.CSafeLoader)


def merge(base: Any, changes: Any) -> Any:
    """`base` with `changes` laid over it, key by key. Changing part of a named preset keeps the rest of it."""
    if not isinstance(changes, dict) or "preset" in changes or not isinstance(base, str | dict):
        return changes
    merged = {"preset": base} if isinstance(base, str) else dict(base)
    return merged | {key: merge(merged.get(key), value) for key, value in changes.items()}
