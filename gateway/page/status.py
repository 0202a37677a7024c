"""The status document, as /spectre/status serves it and the page reads it."""

from typing import Any

Status = dict[str, Any]
