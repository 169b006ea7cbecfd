"""What a writer's reply holds. A reply is untrusted text."""

import re

from markdown_it import MarkdownIt

from apps.benchmarks.judge.source import MAX_SOURCE_BYTES, SourceError, check_kernel

_STRATEGY = re.compile(r"^[#*_ \t]*strategy[*_ \t]*:[*_`\"' \t]*([\w-]+)", re.I | re.M)
_IDEA = re.compile(r"^[#*_ \t]*idea[*_ \t]*:[*_ \t]*(\S.{0,299})", re.I | re.M)
_HEADING = re.compile(r"\A\s*((strategy|idea):.*\n\s*){1,2}", re.I)
MAX_PLAN_CHARACTERS = 20_000
# Without HTML blocks, a fence that directly follows a tag is still a fence.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable("inline")


def blocks(reply: str) -> list[str]:
    """The fenced blocks of the answer, last first, and then the whole answer, which may be a bare file."""
    answer = _answer(reply)
    if len(answer) > MAX_SOURCE_BYTES:
        raise SourceError(f"The reply has {len(answer):,} characters; the limit is {MAX_SOURCE_BYTES:,}.")
    fences = [token.content for token in reversed(_MARKDOWN.parse(answer)) if token.type == "fence"]
    return [*fences, _HEADING.sub("", answer)]


def kernels(reply: str) -> list[str]:
    """The blocks that are kernel files, last first. Raises SourceError if there is none."""
    found, faults = [], []
    for block in blocks(reply):
        if "class ModelNew" in block or "ModelNew =" in block:
            try:
                check_kernel(block)
            except SourceError as error:
                faults.append(error)
            else:
                found.append(block.rstrip() + "\n")
    if found:
        return list(dict.fromkeys(found))
    raise faults[0] if faults else SourceError("The reply holds no code that defines `ModelNew`.")


def strategy(reply: str) -> str | None:
    """The strategy that the writer says it applied."""
    named = _STRATEGY.search(_answer(reply))
    return spelled(named[1]) if named else None


def idea(reply: str) -> str:
    said = _IDEA.search(_answer(reply))
    return said[1].strip() if said else ""


def plan(reply: str) -> str:
    """The last block that is meant as a plan, if there is one."""
    if '"launches"' not in reply:
        return ""
    try:
        found = (block.strip() for block in blocks(reply) if '"launches"' in block)
    except SourceError:
        return ""
    return next((block[:MAX_PLAN_CHARACTERS] for block in found if block.startswith("{")), "")


def fenced(text: str, syntax: str = "python") -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{syntax}\n{text.rstrip()}\n{fence}"


def spelled(slug: str) -> str:
    """Without the capitals and the emphasis that a writer may add."""
    return slug.lower().strip("_")


def _answer(reply: str) -> str:
    """Some servers leave a model's reasoning, drafts included, in front of its answer."""
    _, closed, answer = reply.partition("</think>")
    return answer if closed else "" if reply.lstrip().startswith("<think>") else reply
