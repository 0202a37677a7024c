"""Runs a gateway that takes any sequence for a crowd, and drafts for nothing else."""

import sys

from spectre.gateway import cli
from spectre.gateway.speculation import controller

if __name__ == "__main__":
    controller.LEAST_CROWD, controller.CARE_SECONDS = 1, 1e3
    controller.Controller._round = lambda *_: ()
    sys.exit(cli.main(sys.argv[1:]))
