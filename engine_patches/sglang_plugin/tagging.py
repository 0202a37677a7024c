"""Carries a request's tag, and its number among `n` samples, from HTTP to the scheduler.

They travel as a note in `custom_params`, the only free field that survives the split into
batches and samples. The scheduler takes the note out again.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..target.endpoint import current_tag

NOTE = "__spectre__"


class Note(NamedTuple):
    tag: str = ""
    sample: int = 0


def attach_note(request: Any) -> None:
    params = getattr(request, "sampling_params", None)
    if params is None or not isinstance(params.custom_params, dict | None):
        return
    given = params.custom_params
    tag = current_tag.get()
    seeded_samples = params.sampling_seed is not None and params.n > 1
    if tag or seeded_samples or NOTE in (given or ()):  # a client's own note is overwritten
        note = {"tag": tag, "sample": 0, "alone": given is None}
        params.custom_params = {**(given or {}), NOTE: note}


async def count_samples(send: Callable[..., Awaitable[None]], manager: Any, request: Any) -> None:
    """The samples of one prompt share their parameters, and one seed would make them all equal."""
    params = getattr(request, "sampling_params", None)
    await send(manager, request)
    custom = getattr(params, "custom_params", None)
    if params and isinstance(custom, dict) and NOTE in custom and params.max_new_tokens != 0:
        custom[NOTE]["sample"] += 1


def take_note(params: Any) -> Note:
    custom = params.custom_params
    if not isinstance(custom, dict) or (note := custom.pop(NOTE, None)) is None:
        return Note()
    if note["alone"]:
        params.custom_params = None
    return Note(note["tag"], note["sample"])
