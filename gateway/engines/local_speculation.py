"""A target's own speculation, as far as its engine shows it."""

from dataclasses import dataclass, field

MAX_LOCAL_LENGTH = 62  # that a profile can hold


@dataclass(frozen=True)
class LocalSpeculation:
    """A server's own speculation, such as an EAGLE3 or MTP head."""

    algorithm: str  # empty on vLLM, which does not name it
    length: int  # the most draft tokens that one step can accept
    refused: tuple[str, ...] = ()  # its settings that the plugin does not run on top of
    widths: tuple[int, ...] = ()  # that the plugin would add to its own, where they are wider
    # Tokens a step, over all requests since it started. None until it has logged some steps.
    acceptance_length: float | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        """To follow "its own"."""
        return f"{self.algorithm} drafter".lstrip()
