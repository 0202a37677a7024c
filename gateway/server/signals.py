"""The signals that `serve` acts on. They stay blocked until a worker has its handlers."""

import signal

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
