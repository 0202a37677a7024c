"""The tags and hints of the open requests to one URL of a target, from the proxy to the links."""

import secrets

from spectre.gateway.proxy.hooks import NO_HINTS, RequestHints


class TaggedRequests:
    def __init__(self) -> None:
        # The first part of each tag. It cannot be guessed, so nobody else can tag for these links.
        self.gateway = secrets.token_urlsafe(12)
        self.unannounced: set[str] = set()  # tags that no engine has named on its link yet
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
