"""The status's reason codes in words: what each means, and what to do about it."""

from collections import Counter
from collections.abc import Iterable, Mapping

from spectre.gateway.page import Status

Advice = Mapping[str, tuple[str, str]]

WITHOUT_DRAFTS: Advice = {
    "not_announced": (
        "The request is in the engine's queue, or the engine takes no drafts for it.",
        "If the queue is short, look for max_tokens under 2, prompt embeddings, millions of prompt"
        " tokens at once, or on SGLang custom logit processors and the outlines grammar back end.",
    ),
    "sequence_limit": (
        "The link to this replica has all the sequences that it may.",
        "Spread the load over more gateway workers or replicas.",
    ),
    "memory_limit": (
        "This worker holds all the tokens that it may for speculation.",
        "Add gateway workers: each has a limit of its own.",
    ),
    "prompt_too_long": (
        "The prompt is over the gateway's limit for speculation.",
        "Nothing: it is answered without drafts.",
    ),
    "batch_too_large": (
        "The engine verifies no drafts at its present batch size.",
        "Add a target replica, so that batches are smaller.",
    ),
    "local_is_better": (
        "The target's own drafter does as well, so a tail is only probed now and then.",
        "Nothing: it runs as fast as it would without the gateway.",
    ),
    "not_worth_it": (
        "No draft length promises a gain.",
        "Try a faster or a better-matched tail. Under a heavy batch this is expected.",
    ),
    "no_drafter": ("No tail can draft now.", "See each tail's state, or run spectre check."),
    "no_match": (
        "The lookup finds nothing to copy, and there is no tail.",
        "Give the model drafters.",
    ),
    "no_seat": (
        "The tails' lent slots or KV are taken, or they are draining or have just failed.",
        "Add a tail replica, give the tail more slots or KV, or shorten prompts with compression.",
    ),
    "rejected": (
        "The tail refused its last call. It will be asked again.",
        "If this lasts, read the tail's log, and check that its window is not set too high.",
    ),
    "prefilling": (
        "The tail is still prefilling the prompt.",
        "If this lasts, shorten prompts with compression, and turn on the tail's prefix cache.",
    ),
    "tail_busy": ("The tail's own users have it.", "Add a tail, or raise its max_slowdown."),
    "no_guess": (
        "The tail answered with no token that the target can use.",
        "If this lasts, use a tail that has the target's vocabulary.",
    ),
    "late": (
        "Its drafts come after their step, or are wrong by then.",
        "Use a faster tail, or one nearer to the gateway.",
    ),
}

SKIPPED: Advice = {
    "route": ("Shadow mode does not read this route.", "Nothing."),
    "failed": ("The engine gave an error, or the client left early.", "See the engine's log."),
    "unreadable": (
        "A body was compressed, or had an unknown shape.",
        "Send some requests uncompressed.",
    ),
    "too_large": ("A body was over 2 MB.", "Nothing."),
    "too_short": ("The answer had under two tokens.", "Nothing: drafts would not help it."),
    "batch": ("The request had several prompts.", "Send some prompts one at a time."),
    "media": ("The prompt had images, audio or files.", "Nothing."),
    "stored": (
        "The engine keeps the earlier turns or the answer, so the gateway does not see them.",
        "Send some requests with their whole conversation.",
    ),
    "tools": ("The engine ran a built-in tool within the request.", "Nothing."),
    "reasoning": ("The answer's reasoning was withheld.", "Have the engine return it."),
    "untokenized": (
        "The target's tokenizer or chat template refused it, or was out of reach.",
        "Run spectre check. A model's tokenizer setting gives the gateway its own copy.",
    ),
    "no_drafter": ("No candidate could take it.", "See each candidate's state."),
    "backlog": (
        "The tails have less time than shadow mode asks for.",
        "Lower the share in shadow, or raise their max_slowdown.",
    ),
    "interrupted": ("A tail failed or refused it, three times or for good.", "See the tail's log."),
}


def without_drafts(replicas: Iterable[Status]) -> Counter[str]:
    """Sequences by reason, over a model's replicas."""
    links = filter(None, (replica["speculation"] for replica in replicas))
    return sum((Counter(link["without_drafts"]) for link in links), Counter())


def rows(counts: Mapping[str, int], advice: Advice) -> list[Status]:
    """A table row for each reason, the commonest first."""
    return [
        {
            "reason": reason,
            "count": count,
            "meaning": advice[reason][0],
            "remedy": advice[reason][1],
        }
        for reason, count in Counter(counts).most_common()
    ]
