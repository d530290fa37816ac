from moesim.compiled import Struct, compiled
from moesim.policies.miss.base import Miss
from moesim.policies.view import Fired


class Cpu(Miss):
    """Runs each missing expert on the CPU while the GPU runs the resident ones, as llama.cpp and KTransformers do."""

    name = "cpu"
    fetches = False
    uses_cpu = True

    def start(self) -> None:
        self._kernel = Kernel()

    def hints(self) -> list[str]:
        if self.world.held.any() or not self.world.slots or not self.world.policies["cache"].retains:
            return []
        return ["With `miss: cpu` nothing is fetched, so the cache stayed empty. Use `cache: static`, or a prefetcher."]


class Kernel(Struct):
    @compiled
    def on_cpu(self, fired: Fired) -> int:
        for index in range(fired.choices):
            fired.answer[index] = fired.missing[index]
        return fired.choices
