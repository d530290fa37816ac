"""From a scenario's file and overrides to the list of its runs, each with a validated Scenario of its own."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moesim.errors import InputError
from moesim.policies.registry import DEFAULTS, names
from moesim.privacy import without_paths
from moesim.scenario.document import Document, Place, read_document
from moesim.scenario.inputs import Inputs
from moesim.scenario.keys import absolute_paths, matching, split_key, with_absolute_changes, with_key
from moesim.scenario.messages import explain
from moesim.scenario.origin import restored
from moesim.scenario.own_presets import read_presets
from moesim.scenario.schema import MAX_RUNS, Scenario
from moesim.system.model import changed
from moesim.system.readers.families import read_config
from moesim.system.readers.sources import model_fields, preset_fields
from moesim.trace import load_trace


@dataclass(frozen=True)
class Run:
    """One policy at one sweep point with one seed. Its scenario has that policy alone, and no sweep."""

    label: str
    seed: int
    point: dict[str, Any]  # each swept key's value, as written; of an absolute path, only the name
    scenario: Scenario

    @cached_property
    def spelled_out(self) -> dict[str, Any]:
        return self.scenario.model_dump(mode="json", exclude={"sweep", "seeds", "sha256", "title"})


@dataclass(frozen=True)
class Comparison:
    name: str  # of its file, for messages
    title: str
    written: dict[str, Any]  # with the overrides applied, and paths made absolute
    runs: list[Run]  # by sweep point, then policy, then seed
    inputs: Inputs
    folder: Path  # that the paths in its sweep and its policies' `set` start from

    @property
    def files(self) -> list[Path]:
        """Those that it has read."""
        return [Path(each) for each in (self.name, *self.inputs.digests)]

    def resolved(self) -> dict[str, Any]:
        """A scenario that repeats this one from any folder. Sections that no run changes are spelled out."""
        first, *others = (run.spelled_out for run in self.runs)
        varied = {key.split(".")[0] for key in self.written.get("sweep", {})} | {"policies"}
        if "engine" not in self.written and not first["hardware"]["gpu"]:  # naming it would bring in its rules
            varied.add("engine")
        same = {key: value for key, value in first.items() if all(other[key] == value for other in others)}
        spelled_out = {key: value for key, value in same.items() if key not in varied}
        return with_absolute_changes(self.written, self.folder) | spelled_out | {"sha256": dict(self.inputs.digests)}


def load_scenario(
    source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, inputs: Inputs | None = None
) -> Comparison:
    """Read a YAML file, or a mapping whose paths are relative to the working folder. `overrides` has dotted keys.

    Either may hold a Trace in place of a path, and a policy's class or instance in place of its name.
    """
    inputs = inputs or Inputs()
    if isinstance(source, Mapping):
        document, folder = Document("the scenario", inputs.objects.plain(source)), Path.cwd()
    else:
        document, folder = read_document(Path(source)), Path(source).absolute().parent
    if not isinstance(document.value, dict):
        raise InputError(f"{document.name} is not a scenario, which has keys such as `trace` and `policies`.")
    return _Loader(document, folder, inputs.objects.plain(overrides or {}), inputs).load()


class _Loader:
    def __init__(self, document: Document, folder: Path, overrides: dict[str, Any], inputs: Inputs) -> None:
        self.document, self.folder, self.overrides, self.inputs = document, folder, overrides, inputs
        self.origins: dict[Place, str] = {}  # of the keys that the file's own sections did not set
        self.models: dict[str, dict[str, Any]] = {}

    def load(self) -> Comparison:
        written = self._written()
        sweep, policies = written.get("sweep", {}), written["policies"]
        seeds = written.get("seeds", 1)
        seeds = seeds if isinstance(seeds, int) else len(seeds) if isinstance(seeds, list) else 1
        if (count := math.prod(map(len, sweep.values())) * len(policies) * seeds) > MAX_RUNS:
            raise self._error(("sweep",), f"That makes {count:,} runs; the limit is {MAX_RUNS:,}. Sweep fewer values.")
        runs = []
        shown = itertools.product(*map(without_paths, sweep.values()))
        for values, cells in zip(itertools.product(*sweep.values()), shown, strict=True):
            swept = self._changed(written, dict(zip(sweep, values, strict=True)), ("sweep",))
            point = dict(zip(sweep, cells, strict=True))
            for label in policies:
                scenario = self._validate(swept, label)
                runs += [Run(label, seed, point, scenario) for seed in dict.fromkeys(scenario.seeds)]
        return Comparison(self.document.name, runs[0].scenario.title, written, runs, self.inputs, self.folder)

    def _written(self) -> dict[str, Any]:
        """The scenario with its overrides, and with `policies`, `sweep` and `seeds` in the forms that make runs."""
        written = {key: value for key, value in restored(self.document.value, self.folder).items() if value is not None}
        written.setdefault("policies", {"lru": {}})
        for section in ("policies", "sweep"):
            if not isinstance(written.get(section, {}), dict):
                raise self._error((section,), "It must be a mapping, with one `key: value` on each line.")
        written["policies"] = {label: {} if each is None else each for label, each in written["policies"].items()}
        written = absolute_paths(written, (), self.folder)
        for key, value in self.overrides.items():
            written = self._overridden(written, key, value)
        if "seed" in written:
            if "seeds" in written or type(written["seed"]) is not int or written["seed"] < 0:
                raise self._error(("seed",), "Give one whole number, not negative; or a list under `seeds`, not both.")
            written["seeds"] = [written.pop("seed")]
        if not written["policies"] or not isinstance(written["policies"], dict):
            raise self._error(("policies",), "Give at least one, such as `lru: {cache: lru}`.")
        written["sweep"] = written.get("sweep") or {}
        for key, values in written["sweep"].items() if isinstance(written["sweep"], dict) else [("", None)]:
            if not isinstance(values, list) or not values:
                raise self._error(("sweep", key), "Give a dotted key and a list, such as `budget.experts: [25%, 50%]`.")
            if key.split(".")[0] in ("seed", "seeds", "sweep") or key == "policies":
                raise self._error(("sweep", key), "This cannot be swept. List seeds under `seeds`.")
        return written

    def _overridden(self, written: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
        place = split_key(key, written)
        self.origins[place] = f"--set {key}"
        if isinstance(written.get("sweep"), dict):  # else the sweep would undo the override
            kept = {swept: each for swept, each in written["sweep"].items() if not f"{swept}.".startswith(f"{key}.")}
            written = written | {"sweep": kept}
        value = absolute_paths(value, place, Path.cwd(), self.folder)
        if any(key.startswith(f"{swept}.") for swept in written.get("sweep") or {}):  # it goes on every point
            place, value = ("sweep", key), [value]
        with self._at(place):
            for each in matching(place, written) if "*" in place else [place]:
                written = with_key(written, each, value)
        written.pop({"seed": "seeds", "seeds": "seed"}.get(key, ""), None)
        return written

    def _changed(self, written: dict[str, Any], changes: dict[str, Any], origin: Place) -> dict[str, Any]:
        for key, value in sorted(changes.items(), key=lambda item: item[0].count(".")):  # a whole before its parts
            place = split_key(key, written)
            where = self.origins[place] = self.origins.get((*origin, key), self.document.where((*origin, key)))
            with self._at(place):
                for each in matching(place, written):
                    self.origins[each] = where
                    written = with_key(written, each, absolute_paths(value, each, self.folder))
        return written

    def _validate(self, written: dict[str, Any], label: str) -> Scenario:
        policy = written["policies"][label]
        if not policy and label not in DEFAULTS.values():
            for kind in (kind for kind in DEFAULTS if label in names(kind)):
                mend = f"Write `{label}: {{{kind}: {label}}}`, or choose another label."
                raise self._error(
                    ("policies", label), f"A label chooses nothing, so this would run the defaults. {mend}"
                )
        if isinstance(policy, dict) and isinstance(policy.get("set"), dict):
            written = self._changed(written, policy["set"], ("policies", label, "set"))
        given = written | {"policies": {label: policy}, "sweep": {}, "model": self._model(written)}
        with self._at(("presets",)):
            own = self.inputs.read(read_presets, path) if isinstance(path := given.get("presets"), str) else None
        try:
            return Scenario.model_validate(given, context=own)
        except ValidationError as error:
            raise self._error(*explain(error, Scenario, given)) from error

    def _model(self, written: dict[str, Any]) -> Any:
        """A mapping changes its `preset`; or, without one, the trace's own model, unless it is a whole model."""
        changes = written.get("model") or {}
        changes = {"preset": changes} if isinstance(changes, str) else changes
        if not isinstance(changes, dict):
            return changes
        changes = dict(changes)
        if "preset" in changes:
            name = str(changes.pop("preset"))
            with self._at(("model",)):
                base = self.models[name] = self.models.get(name) or model_fields(name, self.folder)
        elif changes.keys() >= {"layers", "experts", "top_k"}:
            base = {}
        else:
            source = written.get("trace")
            path = source.get("file") if isinstance(source, dict) else source
            base = self._traces_model(path) if isinstance(path, str) and path != "synthetic" else {}
        if not (base or changes):
            raise self._error(("model",), "Name a model, such as `model: mixtral-8x7b`: no trace says what it is.")
        return changed(base, changes)

    def _traces_model(self, path: str) -> dict[str, Any]:
        with self._at(("trace",)):
            trace = self.inputs.read(load_trace, path)
        config, shape = (
            trace.provenance.config,
            {"layers": trace.layers, "experts": trace.experts, "top_k": trace.top_k},
        )
        try:
            if path not in self.models:
                self.models[path] = config if "layers" in config or not config else read_config(config, built=True)
        except InputError as error:
            keys = ", ".join(f"{key}: {value}" for key, value in shape.items())
            mend = f"For this trace, write `model: {{{keys}, expert_size: SIZE}}`."
            raise self._error(("trace",), f"Its model cannot be sized: {error} {mend}") from error
        fields = self.models[path]
        if not fields and trace.provenance.model:  # an imported trace may know only its model's name
            fields = preset_fields(trace.provenance.model) or {}
        return {"name": trace.provenance.model} | fields | shape if fields or trace.experts_known else shape

    @contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self._error(place, str(error)) from error

    def _error(self, place: Place, message: str) -> InputError:
        keys = tuple(part for part in place if isinstance(part, str))
        origins = [
            origin
            for key, origin in self.origins.items()
            if key[: len(keys)] == keys or key in (keys[: len(key)], place[: len(key)])
        ]
        where = origins[-1] if origins else self.document.where(place)
        return InputError(f"{where}: {'.'.join(keys)}: {message}")
