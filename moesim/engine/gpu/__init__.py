"""A GPU that offloads: its expert cache, its copy engine, and its turn in a layer."""

from moesim.engine.gpu.gpu import WHOLE, Gpu, Turns

__all__ = ["WHOLE", "Gpu", "Turns"]
