"""The command line.

The modules that declare commands import the simulator only inside their functions, so that `--help` is quick.
"""

from ipusim.cli.status import main

__all__ = ["main"]
