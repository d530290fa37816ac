"""The SimPy simulation. It owns time, memory and every counter."""

from moesim.compiled import is_on_disk
from moesim.engine.fleet import Fleet
from moesim.engine.fleet.event_loop import EventLoop
from moesim.engine.job import Job, check_needs
from moesim.engine.outcome import Outcome

__all__ = ["Fleet", "Job", "Outcome", "check_needs", "is_compiled", "simulate"]


def simulate(job: Job) -> Outcome:
    """Run one policy at one point. Raises Infeasible if it cannot run there."""
    return Fleet(job).run()


def is_compiled() -> bool:
    """Whether an earlier run has left the engine's code on disk."""
    return is_on_disk(EventLoop._work_ahead)
