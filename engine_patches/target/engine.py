"""What the endpoint needs of an engine's HTTP process."""

from typing import Protocol

from .drafts import PackedDrafts


class Engine(Protocol):
    @property
    def max_prompt(self) -> int:
        """The most tokens that a request's prompt may have."""

    def link_changed(self, gateway: str, link: int | None) -> None:
        """Passes it on to `DraftTable.link_changed` in every scheduler."""

    def offer(self, gateway: str, drafts: PackedDrafts) -> None:
        """Passes them on to `DraftTable.offer` in every scheduler."""

    def stopping(self) -> bool:
        """Whether the server is shutting down, which an open link would hold up."""

    async def greedy_choices(self, context: list[int], draft: list[int]) -> list[int]:
        """The likeliest token after the context and after each draft token. May raise `Refused`."""
