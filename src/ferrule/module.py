"""The public `Module`: the catalogue's, and the ways to make one from what exists already.

Each `from_*` method makes `cls(name)`, so that it gives an `App` when it is called on `App`, and has a part
of `ferrule.sources` fill it. It imports that part itself: an app that has no source loads none.
"""

from ferrule import catalog


class Module(catalog.Module):
    """A group of tools, resources and prompts.

    Args:
        scopes: What a caller needs for everything in the module, on top of each entry's own.
        middleware: Runs around every handler in the module, the first outermost.
        visible: Given the caller, says whether the module's entries exist for them.
    """
