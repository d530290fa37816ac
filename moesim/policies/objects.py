"""A policy that a program gives as a class or an instance. It needs no name, and may hold anything."""

import json
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
from pydantic import create_model

from moesim.errors import InputError
from moesim.policies.base import Policy
from moesim.policies.registry import Options, checked_by, given, is_built_in, options_of


@dataclass(frozen=True)
class PolicyObject:
    name: str  # that stands for it in a scenario
    policy: Policy | type[Policy]

    @cached_property
    def stand_in(self) -> type[Policy]:
        return _copying(self.name, self._prototype(), isinstance(self.policy, type))

    def _prototype(self) -> Policy:
        try:
            return self.policy() if isinstance(self.policy, type) else deepcopy(self.policy)
        except Exception as error:
            how = "made with no arguments" if isinstance(self.policy, type) else "copied"
            mend = "Give an instance" if isinstance(self.policy, type) else "Make that part in `start()`"
            raise InputError(
                f"Each GPU and run needs its own {self.name}, which cannot be {how}: {error}. {mend}."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker. It has not run the program, so a class that it cannot import travels whole."""
        try:
            return _received, (self.name, cloudpickle.dumps(self.policy))
        except Exception as error:
            raise InputError(
                f"{self.name} cannot be sent to another process: {error}. Make that part in `start()`, or use jobs=1."
            ) from error


def offer(policies: Iterable[PolicyObject]) -> None:
    """Let `find` have these, and no others. What is made of one is a copy, so the program's own never changes."""
    given.set({each.name: each.stand_in for each in policies})


def _received(name: str, sent: bytes) -> PolicyObject:
    return PolicyObject(name, cloudpickle.loads(sent))


def as_choice(policy: Policy | type[Policy]) -> str | dict[str, Any]:
    """How a scenario would name a built-in policy that holds only its options. It is empty for any other."""
    kind = policy if isinstance(policy, type) else type(policy)
    if not (is_built_in(kind) and "name" in vars(kind)):
        return ""
    if isinstance(policy, type):
        return policy.name
    options = _written_options(policy)
    return {"name": policy.name, **options} if vars(policy).keys() <= options.keys() else ""


def _written_options(policy: Policy) -> dict[str, Any]:
    """Those that a scenario can hold, as it would. An array or a model is not one."""
    model, written = options_of(type(policy)), {}
    values = model.model_construct(**{option: getattr(policy, option) for option in model.model_fields})
    for option, value in values.model_dump(warnings=False).items():
        with suppress(TypeError, ValueError):
            json.dumps(value)
            written[option] = value
    return written


def _copying(name: str, prototype: Policy, afresh: bool) -> type[Policy]:
    """A class whose options default to the prototype's. Calling it gives a copy; or, `afresh`, a new instance."""
    own, written = type(prototype), _written_options(prototype)
    hints = {option: field.rebuild_annotation() for option, field in options_of(own).model_fields.items()}
    fields: dict[str, Any] = {option: (hints[option], getattr(prototype, option)) for option in written}
    checked = create_model(own.__name__, __base__=Options, **fields)

    def make(_: type, **options: Any) -> Policy:
        changed = {option: value for option, value in options.items() if value != written[option]}
        if changed and not afresh and own.__init__ is not Policy.__init__:
            raise InputError(
                f"`{min(changed)}` of {name} cannot be changed, since its `__init__` has already run. "
                "Give an instance for each value, or the class."
            )
        policy = own(**changed) if afresh else deepcopy(prototype)
        if not afresh:
            values = checked(**changed)
            vars(policy).update({option: getattr(values, option) for option in changed})
        if not hasattr(policy, "name"):
            vars(policy)["name"] = name
        return policy

    marks = {mark: getattr(prototype, mark) for mark in ("bound", "lossy")}
    copying = type(own.__name__, (own,), {"__new__": make, "__module__": own.__module__, **marks})
    checked_by[copying] = checked
    return copying
