"""Runs a gateway that always has its target wait for the lookup, whether or not that pays."""

import sys
from unittest import mock

from spectre.gateway import cli
from spectre.gateway.speculation.planner import Planner

if __name__ == "__main__":
    with mock.patch.object(Planner, "lookup_wait", 0.02):
        sys.exit(cli.main(sys.argv[1:]))
