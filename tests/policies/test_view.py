import numpy as np
from simulating import run

from moesim.policies import Prefetch
from moesim.trace import Trace


def test_a_policy_in_python_sees_the_steps_tokens_up_to_its_layer():
    seen = []

    class Watcher(Prefetch):
        def signals(self):
            return ["mine"]

        def observe(self, fired):
            views = (fired.requests, fired.token_ids, fired.ids_so_far[..., 0], fired.chance("mine"))
            seen.append((fired.decoding, *(each.tolist() for each in views)))

        def predict(self, fired):
            return []

    requests = [np.array([[[0], [1]]]), np.array([[[2], [3]]])]
    trace = Trace.from_requests(requests, 4, token_ids=np.array([70, 80], np.int32))
    trace = trace.with_signal("mine", np.tile([0.5, 0, 1, 0], (2, 2, 1)))
    run(trace, {"prefetch": Watcher}, workload={"concurrency": 2})
    either = [0.75, 0, 1, 0]  # of two tokens
    assert seen == [(2, [0, 1], [70, 80], [[0], [2]], either), (2, [0, 1], [70, 80], [[0, 1], [2, 3]], either)]
