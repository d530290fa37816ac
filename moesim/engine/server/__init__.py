"""A server: a scheduler, a KV cache, a prefix cache and stages."""

from moesim.engine.server.server import Process, Server

__all__ = ["Process", "Server"]
