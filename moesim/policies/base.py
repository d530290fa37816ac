"""What every policy has: a kind, a name, options and a cost. Each kind's `base.py` adds the methods to write."""

from typing import Any, ClassVar, NamedTuple

from moesim.policies.registry import options_of, register

VECTOR = 8  # elements that a plain pass over arrays handles in one operation


class Usage(NamedTuple):
    """What a real implementation of a policy would take in each layer. The time of your Python is never measured."""

    operations: float = 0  # on the host: one for each element of a loop, or each eight of a pass over arrays
    operations_per_token: float = 0  # more, for each of the step's tokens over all GPUs
    kernels: float = 0  # launched on the GPU
    gpu_bytes: int = 0  # that a cache, prefetch or miss policy takes from the room for experts, over all layers
    gpu_seconds: float = 0  # of a kernel that takes longer than its launch


class Policy:
    """Defining a subclass with a `name` makes it known to scenarios.

    Its options are its class attributes that have both a type and a default. A scenario may set them.
    """

    kind: ClassVar[str]
    name: ClassVar[str]  # by which a scenario chooses it
    bound: ClassVar[bool] = False  # it sees the future, so every output marks it as a bound
    lossy: ClassVar[bool] = False  # it changes what the model computes
    reads_file: ClassVar[bool] = False  # it needs the file that its option `path` names, so no search can propose it
    predicts = False  # each layer pays `costs.forecast`, the time of a small predictor on the GPU

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register(cls)

    def __init__(self, **options: Any) -> None:
        for option, value in options_of(type(self))(**options):
            setattr(self, option, value)

    def start(self) -> None:
        """Make your state here, not in `__init__`. It is called once, after `world` or `cluster` is set."""

    def usage(self) -> Usage:
        """What the engine charges it. This may be asked before `start`, but not before `world` or `cluster` is set."""
        return Usage()

    def signals(self) -> list[str]:
        """The names of the trace's signals that it reads. A trace that lacks one is refused."""
        return []

    def forecasts(self) -> list[str]:
        """The names of the forecasts that it reads. The engine charges their predictor's GPU memory."""
        return [name for name in self.signals() if name.startswith("forecast.")]

    def needs_profile(self) -> bool:
        """Whether it cannot do without profile requests or a load table."""
        return False

    def hints(self) -> list[str]:
        """Sentences to show with this run's results."""
        return []

    def _overrides(self, base: type, method: str) -> bool:
        return getattr(type(self), method) is not getattr(base, method)
