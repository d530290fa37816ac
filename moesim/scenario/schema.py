"""What a scenario may say."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, WithJsonSchema, field_validator, model_validator

from moesim import units
from moesim.errors import InputError
from moesim.policies.registry import DEFAULTS, Choice, find, names, options_of
from moesim.system.costs import Costs, Engine
from moesim.system.deployment import Budget, Fault, Kv, Parallel, Pool, Rebalance, Speculation, Workload
from moesim.system.hardware import Hardware
from moesim.system.model import Model
from moesim.system.spec import Count, Spec, Whole, merge, presets
from moesim.system.system import System, serving

S = TypeVar("S", bound=Spec)
MAX_RUNS = 10_000
DEFAULT_ENGINE = "vllm"
Anything = Annotated[Any, WithJsonSchema({})]


class Synthetic(Spec):
    """Made-up routing. What is left out is sized to the workload."""

    like: str | None = Field(None, description="A real trace or a load table, whose statistics it takes")
    requests: Count | None = None
    prompt_tokens: Whole | None = None
    decode_tokens: Count | None = None
    locality: float = Field(
        0,
        ge=-4,
        le=4,
        description="The log of a factor on the variance behind skew and reuse; 0.7 adds up to 10 points of hits",
    )


class TraceSource(Spec):
    """The long form of `trace`."""

    file: str | None = None
    synthetic: Synthetic = Synthetic()

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value if value.keys() & {"file", "synthetic"} else {"synthetic": value}
        return {} if value in (None, "synthetic") else {"file": value}


class Policy(Spec):
    """One line of the comparison. Each choice is a name, or a mapping of `name` and that policy's options."""

    cache: Anything = Field(None, description="What stays on a GPU")
    prefetch: Anything = Field(
        None, description="What moves early. With `chunks`, a wrong copy can be cancelled part-way"
    )
    miss: Anything = Field(None, description="What happens to an expert that is not resident")
    placement: Anything = Field(None, description="Where experts and their replicas live; or a placement's JSON file")
    replica: Anything = Field(None, description="Which copy a token goes to")
    routing: Anything = Field(None, description="Which experts run")
    batching: Anything = Field(None, description="Which of the admitted requests take part in a step")
    balancer: Anything = Field(None, description="Which server of a fleet takes a request")
    set: dict[str, Any] = Field({}, description="Changes to the rest of the scenario, for this policy alone")

    @field_validator(*DEFAULTS)
    @classmethod
    def _choose(cls, value: Any, info: ValidationInfo) -> dict[str, Any] | None:
        kind = str(info.field_name)
        if value is None:
            return None
        options = dict(value) if isinstance(value, dict) else {"name": value}
        if "name" not in options:
            raise InputError(f"Say which {kind} policy these options are for, as in {{name: {DEFAULTS[kind]}, ...}}.")
        name = str(options.pop("name"))
        if kind == "placement" and name.lower().endswith(".json"):
            name, options = "file", {"path": name, **options}
        return {"name": name, **options_of(find(kind, name)).model_validate(options).model_dump()}

    @property
    def choices(self) -> dict[str, Choice]:
        choices = {}
        for kind, default in DEFAULTS.items():
            options = dict(getattr(self, kind) or {"name": default})
            choices[kind] = Choice(kind, options.pop("name"), options)
        return choices


class Servers(Pool):
    """A pool of like servers. Either all of a fleet's do both roles, or none does."""

    policy: Policy = Field(
        Policy(), description="Choices that replace each compared policy's, but not `routing` or `balancer`"
    )

    @field_validator("policy")
    @classmethod
    def _of_one_server(cls, policy: Policy) -> Policy:
        if shared := [key for key in ("routing", "balancer", "set") if getattr(policy, key)]:
            raise InputError(f"`{shared[0]}` is the same for all servers. Put it under `policies`.")
        return policy

    @property
    def choices(self) -> dict[str, Choice]:
        return {kind: choice for kind, choice in self.policy.choices.items() if getattr(self.policy, kind)}


def _profile(value: Any) -> float | str | None:
    if isinstance(value, str) and value.strip().endswith("%"):
        value = units.parse(value, units.SHARES, "25%")
    if isinstance(value, str | None) or (isinstance(value, int | float) and 0 <= value < 1):
        return value
    raise InputError("Give a file, or a share of the trace's requests under 100%, such as '25%'.")


def _with_defaults(spec: S, defaults: Mapping[str, Any]) -> S:
    return spec.model_copy(update={key: each for key, each in defaults.items() if key not in spec.model_fields_set})


class Scenario(Spec):
    """A comparison of policies. Paths are relative to the scenario's file."""

    title: str = Field("", description="The report's heading")
    model: Model = Field(
        description="A preset, a config.json, a folder, a GGUF file, a hub id or a mapping. Default: the trace's"
    )
    trace: TraceSource = Field(
        TraceSource(), description="A trace, .npy or .npz; or the keys of `trace.synthetic`. Default: synthetic routing"
    )
    profile: Annotated[float | str | None, BeforeValidator(_profile)] = Field(
        None, description="What policies learn from: a trace, a load table, or a first share of the trace's requests"
    )
    presets: str | None = Field(None, description="A file of your own presets, as `fit` and `calibrate` write")
    tuning: bool = Field(
        False, description="Replay some profile requests and learn from the rest, to choose options fairly"
    )
    hardware: Hardware = Field({}, validate_default=True)
    costs: Costs | None = Field(None, description="Times of your own, in place of the GPU's")
    engine: Engine = Field(DEFAULT_ENGINE, validate_default=True)
    parallel: Parallel = Field(Parallel(), description="How a server's GPUs share the model")
    servers: list[Servers] = Field([], description="They take the GPUs in order. Left out, one server has them all")
    speculation: Speculation | None = Field(None, description="Speculative decoding")
    kv: Kv = Kv()
    workload: Workload = Field(Workload(), description="The requests")
    budget: Budget = Budget()
    rebalance: Rebalance | None = None
    faults: list[Fault] = Field([], description="GPUs and links that slow or fail")
    policies: dict[str, Policy] = Field(description="By label. The first is the baseline. Default: `lru` alone")
    sweep: dict[str, list[Any]] = Field({}, description="Dotted keys and their values; every combination runs")
    seeds: list[Whole] = Field(
        [0],
        min_length=1,
        description="A list, or how many; `seed` gives one. For arrivals, choices and synthetic routing",
    )
    sha256: dict[str, str] = Field(
        {}, description="Files, and the hashes that they must have. A resolved scenario has it"
    )

    @model_validator(mode="before")
    @classmethod
    def _lay_under_servers(cls, value: Any) -> Any:
        """Each server starts from the scenario's own `parallel` and `budget`."""
        if not isinstance(value, dict) or not isinstance(value.get("servers"), list):
            return value
        common = {key: value[key] for key in ("parallel", "budget") if key in value}
        return value | {"servers": [merge(common, each) for each in value["servers"]]}

    @model_validator(mode="after")
    def _take_engines_defaults(self) -> Self:
        """The spelled-out scenario then says what ran."""
        engine, hardware = serving(self.engine, self.hardware, self.costs), self.hardware

        def dispatching(parallel: Parallel, role: str) -> Parallel:
            return _with_defaults(parallel, {"dispatch": engine.dispatch}).for_role(role)

        limits = engine.limits_on(min(hardware.gpu, key=lambda gpu: gpu.memory), self._groups) if hardware.gpu else {}
        self.__dict__.update(  # the model is frozen to everyone else
            workload=_with_defaults(self.workload, limits),
            parallel=dispatching(self.parallel, "decode" if self.workload.prefilled else "both"),
            servers=[
                each.model_copy(update={"parallel": dispatching(each.parallel, each.role)}) for each in self.servers
            ],
        )
        return self

    @property
    def _groups(self) -> int:
        """The attention groups of the first server that runs prompts."""
        pool = next((each for each in self.servers if each.role != "decode"), Pool(parallel=self.parallel))
        gpus = pool.gpus or self.hardware.count // max(sum(each.count for each in self.servers), 1)
        return max(gpus // pool.parallel.pipeline // pool.parallel.attention, 1)

    @property
    def system(self) -> System:
        parts = (self.model, self.hardware, self.costs, self.engine, self.parallel, self.budget, self.rebalance)
        return System(*parts, tuple(self.faults), tuple(self.servers), self.speculation, self.kv)

    def choices(self, label: str) -> list[Choice]:
        """All that a compared policy runs with, on any server."""
        own = self.policies[label].choices
        return [choice for pool in self.servers or [Servers()] for choice in (own | pool.choices).values()]

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_or_list(cls, value: Any) -> Any:
        if not isinstance(value, int):
            return value
        if not 0 < value <= MAX_RUNS:
            raise InputError(f"A number of seeds must be from 1 to {MAX_RUNS:,}. For particular seeds, give a list.")
        return list(range(value))


def json_schema() -> dict[str, Any]:
    """For editors. It admits the short forms that validation expands, and lists the policies with their options."""
    schema = Scenario.model_json_schema()
    parts, text = schema["$defs"], {"type": "string"}
    del schema["required"], parts["Model"]["required"]
    schema["properties"] |= {"seed": {"type": "integer"}, "origin": text}
    parts["Model"]["properties"]["preset"] = text
    parts["Arrivals"]["properties"]["poisson"] = text
    parts["Model"] = {"anyOf": [{"enum": list(presets("models"))}, text, parts["Model"]]}
    parts["Arrivals"] = {"anyOf": [text, parts["Arrivals"]]}
    parts["TraceSource"] = {"anyOf": [text, parts["TraceSource"], {"$ref": "#/$defs/Synthetic"}]}
    for listed in (
        schema["properties"]["seeds"],
        parts["Model"]["anyOf"][-1]["properties"]["expert_size"],
        parts["Hardware"]["anyOf"][-1]["properties"]["gpu"],
    ):
        listed["anyOf"] = [listed["items"], {"type": listed.pop("type"), "items": listed.pop("items")}]
    for kind in DEFAULTS:
        forms: list[dict[str, Any]] = [{"enum": names(kind)}, text]
        for name in names(kind):
            options = options_of(find(kind, name)).model_json_schema()
            options["properties"]["name"] = {"const": name}
            forms.append(options | {"required": ["name"], "description": find(kind, name).__doc__ or name})
        parts["Policy"]["properties"][kind] = {"anyOf": forms}
    return schema
