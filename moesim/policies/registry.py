"""Finding a policy by its kind and name, and checking the options that a scenario gives it."""

import inspect
import pkgutil
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, ClassVar, get_origin
from weakref import WeakKeyDictionary

from pydantic import create_model

from moesim.errors import InputError, suggest
from moesim.system.spec import Spec

if TYPE_CHECKING:
    from moesim.policies.base import Policy

DEFAULTS = {
    "cache": "lru",
    "prefetch": "none",
    "miss": "fetch",
    "placement": "contiguous",
    "replica": "nearest",
    "routing": "exact",
    "batching": "fifo",
    "balancer": "least-loaded",
}
_registry: dict[str, dict[str, type["Policy"]]] = {kind: {} for kind in DEFAULTS}
checked_by = WeakKeyDictionary[type["Policy"], type[Spec]]()
given = ContextVar[dict[str, type["Policy"]]]("given")  # as objects, for this thread's scenario: see objects.py


class Options(Spec, arbitrary_types_allowed=True):
    """An instance made in Python may be given an array or a model."""


@dataclass(frozen=True)
class Choice:
    """A policy by name, with the options that a scenario gave it."""

    kind: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def make(self) -> Any:
        return find(self.kind, self.name)(**self.options)


def options_of(policy: type["Policy"]) -> type[Spec]:
    """A policy's options, as a model that checks them."""
    if policy in checked_by:
        return checked_by[policy]
    fields: dict[str, Any] = {
        option: (hint, getattr(policy, option))
        for parent in reversed(policy.__mro__)
        for option, hint in inspect.get_annotations(parent, eval_str=True).items()
        if hasattr(policy, option) and not option.startswith("_") and ClassVar not in (hint, get_origin(hint))
    }
    return checked_by.setdefault(policy, create_model(policy.__name__, __base__=Options, **fields))


def register(policy: type["Policy"]) -> None:
    if not is_built_in(policy) and policy.name in _built_in_names(policy.kind):
        raise InputError(f"There is already a {policy.kind} policy named '{policy.name}'. Give yours another name.")
    _registry[policy.kind][policy.name] = policy


def find(kind: str, name: str) -> type["Policy"]:
    """A built-in policy, or one from a plugin or an installed package's `moesim.policies` entry point."""
    if is_object_name(name):
        return _given(kind, name)
    if name in _built_in_names(kind):
        import_module(f"moesim.policies.{kind}.{name.replace('-', '_')}")
    elif name not in _registry[kind]:
        known = names(kind)
        if name not in known:
            raise InputError(
                f"There is no {kind} policy '{name}'. {suggest(name, known)} To use one of your own, add --plugin FILE."
            )
    return _registry[kind][name]


def is_object_name(text: str) -> bool:
    """Whether it stands in a scenario for something that a program gave."""
    return text.startswith("<") and text.endswith(">")


def _given(kind: str, name: str) -> type["Policy"]:
    if not (policy := given.get({}).get(name)):
        raise InputError(f"{name} was an object in a Python program. Run that, or name a policy of a --plugin.")
    if policy.kind != kind:
        raise InputError(f"{name} is a {policy.kind} policy. Put it under `{policy.kind}`.")
    return policy


def names(kind: str) -> list[str]:
    _load_installed(tuple(sys.path))
    return sorted({*_built_in_names(kind), *_registry[kind]})


@cache
def _load_installed(_path: tuple[str, ...]) -> None:
    """Once for each `sys.path`, since it opens a file of every installed package."""
    for entry in entry_points(group="moesim.policies"):
        entry.load()


@cache
def _built_in_names(kind: str) -> list[str]:
    """Each is one module, imported only when it is used. Shared code lives in `base` or behind an underscore."""
    modules = pkgutil.iter_modules(import_module(f"moesim.policies.{kind}").__path__)
    return [each.name.replace("_", "-") for each in modules if each.name != "base" and each.name[0] != "_"]


def is_built_in(policy: type) -> bool:
    return policy.__module__.startswith("moesim.")
