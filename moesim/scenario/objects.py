"""Traces and policies that a program puts in a scenario. Each stands there under a name, such as `<trace>`."""

import json
import shutil
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from moesim.errors import InputError
from moesim.policies.base import Policy
from moesim.policies.objects import PolicyObject, as_choice, offer
from moesim.scenario.document import Place
from moesim.trace import Trace, save_trace


class Objects:
    """A trace goes through a temporary file, so it is checked, hashed and sent to workers as any other is."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by name
        self.policies: list[PolicyObject] = []
        self._names: dict[int, str] = {}  # by id
        self._kept: list[Any] = []  # so that no id is used again

    @cached_property
    def identity(self) -> dict[str, str]:
        """Nothing tells whether a policy's code has changed, so its saved runs are never taken for this one's."""
        return {each.name: uuid.uuid4().hex for each in self.policies}

    def plain(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What YAML would have given: paths as text, tuples and arrays as lists, and objects as their names."""
        named = self._named(values, ())
        offer(self.policies)
        return json.loads(json.dumps(named, default=lambda each: getattr(each, "tolist", each.__str__)()))

    def _named(self, value: Any, place: Place) -> Any:
        if isinstance(value, Mapping):
            return {key: self._named(each, (*place, *_parts(key, place))) for key, each in value.items()}
        several = list(value) if isinstance(value, list | tuple) else [value]
        if place[:1] == ("policies",) and len(place) == 2 and several and all(map(_is_policy, several)):
            if len({each.kind for each in several}) < len(several):
                raise InputError(f"policies.{place[1]}: A label has one policy of a kind. Give each its own label.")
            return {each.kind: self._policy(each) for each in several}
        if isinstance(value, list | tuple):
            return [self._named(each, place) for each in value]
        return self._trace(value) if isinstance(value, Trace) else self._policy(value) if _is_policy(value) else value

    def _trace(self, trace: Trace) -> str:
        name = self._name(trace, "trace")
        if name not in self.files:
            self.files[name] = self._folder / f"{len(self.files)}.safetensors"
            save_trace(replace(trace, hidden=None), self.files[name])
        return name

    def _policy(self, policy: Policy | type[Policy]) -> str | dict[str, Any]:
        if choice := as_choice(policy):
            return choice
        name = self._name(policy, (policy if isinstance(policy, type) else type(policy)).__name__)
        if all(each.name != name for each in self.policies):
            self.policies.append(PolicyObject(name, policy))
        return name

    def _name(self, thing: Any, word: str) -> str:
        if id(thing) not in self._names:
            names = [f"<{word}>", *(f"<{word} {number + 2}>" for number in range(len(self._names)))]
            self._names[id(thing)] = next(name for name in names if name not in self._names.values())
            self._kept.append(thing)
        return self._names[id(thing)]

    @cached_property
    def _folder(self) -> Path:
        folder = mkdtemp(prefix="moesim-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _parts(key: Any, place: Place) -> list[str]:
    """Only an override's key is dotted."""
    return [str(key)] if place else str(key).split(".")


def _is_policy(value: Any) -> bool:
    return isinstance(value, Policy) or (isinstance(value, type) and issubclass(value, Policy))
