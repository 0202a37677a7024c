import sys

from spectre.gateway.cli import main

sys.exit(main())
