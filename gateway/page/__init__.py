"""The status page at /spectre/."""

from typing import Any

Status = dict[str, Any]  # the document that /spectre/status serves, or a part of it
