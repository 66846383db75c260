"""The `feedframe` command: argument parsing and output formatting.

Commands import the library only when they run, so that `--help` does not import NumPy, Numba or torch.
"""

from feedframe.cli.entry_point import main

__all__ = ["main"]
