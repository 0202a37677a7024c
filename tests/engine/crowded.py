"""Runs a gateway that takes any sequence for a crowd, and drafts for nothing else."""

import sys

from spectre.gateway import cli
from spectre.gateway.speculation import core

if __name__ == "__main__":
    core.LEAST_CROWD, core.CARE_SECONDS = 1, 1e3
    core.Core._round = lambda *_: ()
    sys.exit(cli.main(sys.argv[1:]))
