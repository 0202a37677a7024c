"""What the proxy knows of a request that its target will not tell the link."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Note:
    prediction: str = field(default="", repr=False)  # what the client expects the answer to be
    tenant: bytes = b""  # whose earlier answers it may use; empty: nobody's


NO_NOTE = Note()


class Notes:
    """Those of one replica's open requests, by tag."""

    def __init__(self) -> None:
        self.unannounced: set[str] = set()  # tags that the engine has yet to name on the link
        self._notes: dict[str, Note] = {}

    def add(self, tag: str, note: Note) -> None:
        self._notes[tag] = note
        self.unannounced.add(tag)

    def announced(self, tag: str) -> Note:
        self.unannounced.discard(tag)
        return self._notes.get(tag, NO_NOTE)

    def pop(self, tag: str) -> Note:
        self.unannounced.discard(tag)
        return self._notes.pop(tag)
