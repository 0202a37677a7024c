"""The hints of one target replica's open requests, from the proxy to the link."""

from spectre.gateway.proxy.hooks import NO_HINTS, RequestHints


class TaggedRequests:
    def __init__(self) -> None:
        self.unannounced: set[str] = set()  # tags that the engine has yet to name on the link
        self._hints: dict[str, RequestHints] = {}

    def add(self, tag: str, hints: RequestHints) -> None:
        self._hints[tag] = hints
        self.unannounced.add(tag)

    def announced(self, tag: str) -> RequestHints:
        self.unannounced.discard(tag)
        return self._hints.get(tag, NO_HINTS)

    def pop(self, tag: str) -> RequestHints:
        self.unannounced.discard(tag)
        return self._hints.pop(tag)
