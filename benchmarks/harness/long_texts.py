"""Long prompts, made from Spec-Bench's retrieval questions and news articles by a fixed rule."""

from collections.abc import Awaitable, Callable, Iterator

from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.terminal import ToolError

Count = Callable[[str], Awaitable[int]]  # of a text's tokens

SUMMARIZE = "Summarize: "  # before each of Spec-Bench's articles
DEPTHS = (0.5, 0.2, 0.8)  # where a question's own passages stand among the others, in turn


async def build(source: list[Prompt], number: int, tokens: int, count: Count) -> list[Prompt]:
    """The two kinds take turns. Texts come in the order of their hashes, each once."""
    questions, articles = _texts(source, "rag"), _texts(source, "summarization")
    built = []
    for index in range(number):
        if index % 2:
            kind, text = "summary", await _summary(articles, tokens, count)
        else:
            depth = DEPTHS[index // 2 % len(DEPTHS)]
            kind, text = "retrieval", await _retrieval(questions, depth, tokens, count)
        built.append(Prompt(f"{kind} {index // 2 + 1}", kind, [{"role": "user", "content": text}]))
    return built


def _texts(source: list[Prompt], group: str) -> Iterator[str]:
    members = [prompt for prompt in source if prompt.group == group]
    for prompt in prompts.choose(members, len(members)):
        yield prompt.messages[-1]["content"]
    raise ToolError(f"too few prompts in the group {group}: pass Spec-Bench's file as --prompts")


async def _retrieval(questions: Iterator[str], depth: float, tokens: int, count: Count) -> str:
    """A Spec-Bench question is its passages, one a line, and then the question."""
    *own, question = next(questions).splitlines()
    ending = f"\nAnswer this question in a full paragraph: {question}"
    others: list[str] = []
    spare: list[str] = []
    while await count("\n".join([*others, *own, ending])) < tokens:
        spare = spare or next(questions).splitlines()[:-1]
        others.append(spare.pop(0))
    at = round(depth * len(others))
    return "\n".join([*others[:at], *own, *others[at:], ending])


async def _summary(articles: Iterator[str], tokens: int, count: Count) -> str:
    """The last article is cut at a sentence's end."""
    ending = "\n\nSummarize each of these articles in a paragraph."
    text = ""
    while True:
        text += "\n\nArticle:"
        for sentence in next(articles).removeprefix(SUMMARIZE).split(". "):
            text += f" {sentence.removesuffix('.')}."
            if await count(text + ending) >= tokens:
                return text.lstrip() + ending
