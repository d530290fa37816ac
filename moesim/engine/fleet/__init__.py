"""A fleet: servers behind a front end, and the processes that act on them."""

from moesim.engine.fleet.fleet import Fleet

__all__ = ["Fleet"]
