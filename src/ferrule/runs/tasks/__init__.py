"""Durable tasks: their lifecycle, and the worker that runs them."""
