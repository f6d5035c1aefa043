"""Takes standard input and output away from everything but the protocol."""

import io
import os
import sys


class Descriptors:
    """Private copies of descriptors 0 and 1. Anyone else now reads nothing, and writes to standard error.

    The swap is made on the descriptors, so it holds for C libraries and child processes too.
    """

    def __init__(self) -> None:
        self.input = os.dup(0)
        self.output = os.dup(1)
        with open(os.devnull, "rb") as nothing:
            _point(0, nothing.fileno())
        _point(1, 2)
        # This flushes, after the swap: what was printed earlier and is still in the buffer is diverted too.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def give_back(self) -> None:
        """For a process that turns out not to speak stdio."""
        sys.stdout.flush()
        for standard, private in enumerate((self.input, self.output)):
            _point(standard, private)
            os.close(private)


def _point(standard: int, at: int) -> None:
    os.dup2(at, standard)
    if sys.platform == "win32":
        from mcp.os.win32.utilities import rebind_std_handle_to_fd

        # Child processes inherit the Win32 handle, not the descriptor.
        rebind_std_handle_to_fd(standard)
