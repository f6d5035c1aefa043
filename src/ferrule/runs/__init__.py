"""Runs a handler: the executor, the drivers that keep a suspended run, and tasks."""
