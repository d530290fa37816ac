"""What every policy has: a kind, a name and options. Defining a named subclass registers it."""

import inspect
import pkgutil
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, ClassVar, NamedTuple, get_origin
from weakref import WeakKeyDictionary

from pydantic import create_model

from moesim.errors import InputError, suggest
from moesim.system.spec import Spec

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
VECTOR = 8  # elements that a plain pass over arrays handles in one operation
_registry: dict[str, dict[str, type["Policy"]]] = {kind: {} for kind in DEFAULTS}
checked_by = WeakKeyDictionary[type["Policy"], type[Spec]]()
given = ContextVar[dict[str, type["Policy"]]]("given")  # as objects, for this thread's scenario: see objects.py


class Usage(NamedTuple):
    """What a policy's decisions take in each layer, and what it keeps. It is counted from the work, never timed."""

    operations: float = 0  # on the host: one for each element that a loop handles, or each VECTOR of them
    operations_per_token: float = 0  # more, for each of the step's tokens over all GPUs
    kernels: float = 0  # launched on the GPU
    gpu_bytes: int = 0  # that a cache, prefetch or miss policy takes from the room for experts
    gpu_seconds: float = 0  # of a kernel that takes longer than its launch


class Options(Spec, arbitrary_types_allowed=True):
    """An instance made in Python may be given an array or a model."""


class Policy:
    """A policy's options are its annotated class attributes. A scenario may set them, and they are checked by type."""

    kind: ClassVar[str]
    name: ClassVar[str]
    bound: ClassVar[bool] = False  # it sees the future, so every output marks it as a bound
    lossy: ClassVar[bool] = False  # it changes what the model computes
    reads_file: ClassVar[bool] = False  # it needs the one that its option `path` names, so no search can propose it
    predicts = False  # each layer pays the cost of a forecast

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        if not is_built_in(cls) and cls.name in _built_in_names(cls.kind):
            raise InputError(f"There is already a {cls.kind} policy named '{cls.name}'. Give yours another name.")
        _registry[cls.kind][cls.name] = cls

    def __init__(self, **options: Any) -> None:
        for option, value in options_of(type(self))(**options):
            setattr(self, option, value)

    def signals(self) -> list[str]:
        """The signals that a trace must have for this policy."""
        return []

    def forecasts(self) -> list[str]:
        """The forecasts that it reads. Their predictor takes GPU memory."""
        return [name for name in self.signals() if name.startswith("forecast.")]

    def usage(self) -> Usage:
        """What the engine charges it. This may be asked before `start`, but not before `world` or `cluster` is set."""
        return Usage()

    def needs_profile(self) -> bool:
        """Whether it cannot do without profile requests or a load table."""
        return False

    def start(self) -> None:
        """Set up, before the first step."""

    def hints(self) -> list[str]:
        """What the user should know about this run, after it."""
        return []

    def _overrides(self, base: type, method: str) -> bool:
        return getattr(type(self), method) is not getattr(base, method)


@dataclass(frozen=True)
class Choice:
    """A policy by name, with the options that a scenario gave it."""

    kind: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def make(self) -> Any:
        return find(self.kind, self.name)(**self.options)


def options_of(policy: type[Policy]) -> type[Spec]:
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


def find(kind: str, name: str) -> type[Policy]:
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


def _given(kind: str, name: str) -> type[Policy]:
    if not (policy := given.get({}).get(name)):
        raise InputError(f"{name} was an object in a Python program. Run that, or name a policy of a --plugin.")
    if policy.kind != kind:
        raise InputError(f"{name} is a {policy.kind} policy. Put it under `{policy.kind}`.")
    return policy


def names(kind: str) -> list[str]:
    for entry in entry_points(group="moesim.policies"):
        entry.load()
    return sorted({*_built_in_names(kind), *_registry[kind]})


@cache
def _built_in_names(kind: str) -> list[str]:
    """Each is one module, imported only when it is used. Shared code lives in `base` or behind an underscore."""
    modules = pkgutil.iter_modules(import_module(f"moesim.policies.{kind}").__path__)
    return [each.name.replace("_", "-") for each in modules if each.name != "base" and each.name[0] != "_"]


def is_built_in(policy: type) -> bool:
    return policy.__module__.startswith("moesim.")
