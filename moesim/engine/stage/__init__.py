"""A stage: some layers on some GPUs, their placement, and the plan of each step."""

from moesim.engine.stage.stage import Stage

__all__ = ["Stage"]
