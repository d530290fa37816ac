from moesim.compiled import Struct, compiled
from moesim.policies.prefetch.base import Prefetch
from moesim.policies.view import Fired, Future
from moesim.system.spec import Count


class Oracle(Prefetch):
    """Fetches exactly what the next `distance` layers will ask for, in order. It sees the future.

    It is marked as a bound because it cannot be built, but it bounds no figure: a guess that looks further ahead can
    beat it, and on a busy link so can fetching nothing early.
    """

    name = "oracle"
    bound = True
    predicts = False

    distance: Count = 1

    def start(self) -> None:
        self._kernel = Kernel(future=self.world.future, reach=min(self.distance, self.world.layers))


class Kernel(Struct):
    future: Future
    reach: int

    @compiled
    def predict(self, fired: Fired) -> int:
        future = self.future
        keys = future.accessed[future.bounds[future.moment + 1] : future.bounds[future.moment + 1 + self.reach]]
        for index, key in enumerate(keys):
            fired.answer[index] = key
        return len(keys)
