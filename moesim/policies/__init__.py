"""Policies decide; they own nothing. Subclass one of the eight kinds, and give the class a `name`."""

from moesim.policies.balancer.base import Balancer, Candidate, Request
from moesim.policies.base import Policy, Usage
from moesim.policies.batching.base import Batching, Ready
from moesim.policies.cache.base import Cache, RankedCache
from moesim.policies.history import History
from moesim.policies.miss.base import Miss
from moesim.policies.placement.base import Placer
from moesim.policies.prefetch.base import Lookahead, Prefetch
from moesim.policies.replica.base import Replica
from moesim.policies.routing.base import Routing
from moesim.policies.view import Fired, GpuPolicy, World

__all__ = [
    "Balancer",
    "Batching",
    "Cache",
    "Candidate",
    "Fired",
    "GpuPolicy",
    "History",
    "Lookahead",
    "Miss",
    "Placer",
    "Policy",
    "Prefetch",
    "RankedCache",
    "Ready",
    "Replica",
    "Request",
    "Routing",
    "Usage",
    "World",
]
