"""Everything that crosses /verify_tokens. docs/protocol.md is the prose version.

A frame is a 4-byte big-endian length and one MessagePack map. Unknown fields are ignored, so a
release may add fields that have defaults. A position counts output tokens: the first token of an
answer is at position 0.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

VERSIONS = (1,)
PATH = "/verify_tokens"
LINK_CONTENT_TYPE = "application/x-spectre-link"
LINK_KEY_VARIABLE = "SPECTRE_LINK_KEY"
TARGET_VARIABLE = "SPECTRE_TARGET"  # 1 turns the target's plugin on, whatever else speculates
TAG_HEADER = "x-spectre-tag"  # "<gateway id>.<request id>"
# The same tag. sglang-router passes on only a few headers, among them those that begin like this.
ROUTED_TAG_HEADER = "x-request-id-spectre"
TAG_HEADERS = TAG_HEADER, ROUTED_TAG_HEADER
NOISE_SUFFIX = ".noise"  # ends the tag of a request if one of its tails has the drafter plugin
# A capability. An engine has it if it runs a drafter of its own, such as an EAGLE3 or MTP head.
# A gateway has it if it reckons with that drafter.
LOCAL_DRAFTS = "local_drafts"
# A capability. An engine has it if it never waits for a draft, whatever the draft asks.
NEVER_WAITS = "never_waits"
# A capability. An engine has it if it holds a draft's branches.
BRANCHES = "branches"

MAX_DRAFT_TOKENS = 256
MAX_BRANCHES = 16  # one at each of a draft's first so many tokens
MAX_BRANCH_TOKENS = 16
MAX_GATEWAY_FRAME = 1 << 20
MAX_ENGINE_FRAME = 16 << 20  # one `Opened` with a prompt of three million tokens
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # a link that hears nothing for this long is dead
# One link may hold up everyone's next step for this many steps' time, within these bounds (s).
WAIT_STEPS, MIN_WAIT_CAP, MAX_WAIT_CAP = 4, 0.1, 1.0

Count = Annotated[int, Meta(ge=0, lt=1 << 53)]
Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Seconds = Annotated[float, Meta(ge=0, le=86400)]


def target_is_asked_for() -> bool:
    """Whether SPECTRE_TARGET turns the target's plugin on. A misspelt value is a ValueError."""
    if (value := os.environ.get(TARGET_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{TARGET_VARIABLE} is 1 or 0, not {value!a}")
    return value == "1"


def link_key() -> str | None:
    """SPECTRE_LINK_KEY, less the whitespace around it: a secret made from a file ends in a newline.

    Raises a ValueError, which does not quote the key, if it cannot be a header's value.
    """
    given = os.environ.get(LINK_KEY_VARIABLE, "")
    key = given.strip()
    if given and not key:
        raise ValueError(f"{LINK_KEY_VARIABLE} holds only whitespace")
    for place, character in enumerate(key, 1):
        if not (character.isprintable() or character == "\t"):
            raise ValueError(
                f"{LINK_KEY_VARIABLE} cannot be sent in a header: its character {place} is a line"
                " break, a control character or not UTF-8"
            )
    return key or None


class ProtocolError(Exception):
    """The peer broke the protocol. The text is safe to log and to send back."""


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    pass


class GatewayHello(Message, frozen=True, kw_only=True, tag="hello"):
    versions: tuple[int, ...]
    gateway: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    capabilities: tuple[str, ...] = ()


class EngineHello(Message, frozen=True, kw_only=True, tag="hello"):
    versions: tuple[int, ...]
    fingerprint: str
    vocab_size: Count
    widths: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1)]
    capabilities: tuple[str, ...] = ()
    local_length: Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] = 0  # of each local draft


class Branch(Struct, frozen=True, array_like=True, gc=False):
    """The draft for after one rollback: to `tokens[0]`, in place of the draft's token `at`."""

    at: Annotated[int, Meta(ge=0, lt=MAX_BRANCHES)]
    tokens: Annotated[tuple[int, ...], Meta(max_length=MAX_BRANCH_TOKENS)]
    limit: Count


class Draft(Struct, frozen=True, omit_defaults=True, gc=False):
    """A sequence's newest guess. It replaces the one before."""

    sequence: Count
    position: Count
    tokens: Annotated[tuple[int, ...], Meta(max_length=MAX_DRAFT_TOKENS)]
    limit: Count = MAX_DRAFT_TOKENS  # verify at most this many in one step
    wait: Seconds = 0.0  # how long the target may wait for the next, once this one is used up
    # Entry i replaces `limit` for a step that starts with i of these tokens committed.
    limits: Annotated[tuple[Count, ...], Meta(max_length=MAX_DRAFT_TOKENS)] = ()
    # If it first differs from the local draft at token i, it is verified only if byte i is not 0.
    overrides: Annotated[bytes, Meta(max_length=MAX_DRAFT_TOKENS)] = b""
    branches: Annotated[tuple[Branch, ...], Meta(max_length=MAX_BRANCHES)] = ()

    def limit_at(self, position: int) -> int:
        passed = position - self.position
        return self.limits[passed] if 0 <= passed < len(self.limits) else self.limit


class Drafts(Message, frozen=True, kw_only=True, tag="draft"):
    drafts: tuple[Draft, ...] = ()  # none: a heartbeat


class Sampling(Struct, frozen=True, omit_defaults=True):
    temperature: float = 0.0  # 0: greedy
    max_tokens: Count | None = None
    constrained: bool = False  # by a grammar
    # What a tail needs to make the target's draws with its own logits.
    noise_key: Int64 | None = None
    vllm_noise: tuple[Int64, Count] | None = None  # or vLLM's seed, and its first draw's position
    top_k: Count = 0  # 0: any
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def shares_noise(self) -> bool:
        return self.temperature > 0 and (self.noise_key is not None or self.vllm_noise is not None)


class Opened(Message, frozen=True, kw_only=True, tag="opened"):
    tag: str
    sequence: Count
    prompt: tuple[Count, ...]
    output: tuple[Count, ...] = ()
    sampling: Sampling = Sampling()
    cache_salt: str | None = None


class Commit(Struct, frozen=True, omit_defaults=True, gc=False):
    """What one step did for one sequence."""

    sequence: Count
    position: Count
    tokens: tuple[Count, ...]  # the accepted draft tokens, then the target's own
    # The step checked one chain, which starts with so many tokens of each draft.
    verified: Count = 0  # the gateway's
    local_verified: Count = 0  # the engine's own
    local_right: Count = 0  # how many of `tokens` the local draft starts with, checked or not


class Step(Struct, frozen=True, omit_defaults=True):
    """One decode step of the whole batch, other clients' sequences included."""

    seconds: Seconds  # without the wait
    batch: Count
    width: Count
    rows: Count  # tokens in the forward pass, padding included
    waited: Seconds = 0.0
    max_width: Count = 0  # the widest step that a batch of this size may take; 0: any


class Verdict(Message, frozen=True, kw_only=True, tag="verdict"):
    commits: tuple[Commit, ...] = ()  # none: a heartbeat
    step: Step | None = None  # None for a prefill


class Closed(Message, frozen=True, kw_only=True, tag="closed"):
    sequence: Count
    reason: str


class Refusal(Message, frozen=True, kw_only=True, tag="error"):
    """The engine's last frame on a link that it ends."""

    code: str
    message: str


class OneShot(Struct, frozen=True):
    context_ids: Annotated[list[int], Meta(min_length=1)]
    draft_ids: Annotated[list[int], Meta(max_length=MAX_DRAFT_TOKENS)] = []


class OneShotResult(Struct, frozen=True):
    accepted: int
    next_token: int


FromGateway = GatewayHello | Drafts
FromEngine = EngineHello | Opened | Verdict | Closed | Refusal

_encoder = msgspec.msgpack.Encoder()
T = TypeVar("T")


def frame(message: Message) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(4, "big") + body


class FrameReader(Generic[T]):
    """Bytes in, in any pieces; messages out. Holds at most one frame and one piece."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[T]", limit: int) -> None:
        self._decoder = decoder
        self._limit = limit
        self._buffer = bytearray()

    @property
    def incomplete(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> Iterator[T]:
        self._buffer += data
        while len(self._buffer) >= 4:
            size = int.from_bytes(self._buffer[:4], "big")
            if size > self._limit:
                raise ProtocolError(f"a frame of {size} bytes is over the limit of {self._limit}")
            if len(self._buffer) < 4 + size:
                return
            body = self._buffer[4 : 4 + size]
            del self._buffer[: 4 + size]
            try:
                message = self._decoder.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"malformed frame: {str(error)[:200]!a}") from None
            yield message


def gateway_frames() -> FrameReader[FromGateway]:
    return FrameReader(msgspec.msgpack.Decoder(FromGateway), MAX_GATEWAY_FRAME)


def engine_frames() -> FrameReader[FromEngine]:
    return FrameReader(msgspec.msgpack.Decoder(FromEngine), MAX_ENGINE_FRAME)


def common_version(theirs: Iterable[int]) -> int:
    offered = sorted(set(theirs))
    if common := set(offered) & set(VERSIONS):
        return max(common)
    raise ProtocolError(
        f"no common protocol version: one side speaks {offered[:8]}, the other {list(VERSIONS)};"
        " upgrade spectre-gateway on the older side"
    )


# Stock engines do not hand out their vocabulary, but all of them tokenize. Two tokenizers that
# give this text the same ids are taken to be one. Changing the text changes the protocol.
FINGERPRINT_TEXT = (
    "The harbour's 3 lighthouses blinked 1,024 times; nobody counted.\n\n"
    "def area(r):\n\treturn 3.14159 * r ** 2    # {'unit': \"m^2\"}\n"
    "Größere Äpfel, déjà vu, mañana, привет мир, 你好世界, こんにちは, مرحبا, 🙂🚀"
    " photosynthesis internationalization https://example.org/a_b?c=d"
)


def fingerprint(ids: Iterable[int]) -> str:
    """Names a vocabulary by its ids for FINGERPRINT_TEXT, with no special tokens added."""
    return hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest()[:16]
