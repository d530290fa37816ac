"""The SimPy simulation. It owns time, memory and every counter."""

from moesim.engine.fleet import Fleet
from moesim.engine.job import Job, check_needs
from moesim.engine.outcome import Outcome

__all__ = ["Fleet", "Job", "Outcome", "check_needs", "simulate"]


def simulate(job: Job) -> Outcome:
    """Run one policy at one point. Raises Infeasible if it cannot run there."""
    return Fleet(job).run()
