"""Runs an app as a process: transports, workers, signals and logs."""

from ferrule.serving.commands import refusing_to_serve, run_tasks, serve
from ferrule.serving.logs import configure_logging

__all__ = ["configure_logging", "refusing_to_serve", "run_tasks", "serve"]
