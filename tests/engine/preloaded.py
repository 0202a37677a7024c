"""What every engine imports. The fork server imports it once, for all of them."""

import os

from tests.engine.forked import CPU_ENVIRONMENT

os.environ.update(CPU_ENVIRONMENT)

import sglang.srt.entrypoints.http_server
import sglang.srt.managers.scheduler
import sglang.srt.models.registry  # noqa: F401
