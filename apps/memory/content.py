"""What a strategy says, as a value: the same in the library's files, in a form, in an export and in a revision."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from apps.benchmarks.judge.verdict import Bottleneck, Language
from apps.memory.operators import Family

PRIOR = 0.25  # Above most of the shipped library, so that a team's own strategy gets its turn.

Kind = Literal["cuda", "cpu"]
Dtype = Literal["float32", "bfloat16", "float16"]
Syntax = Literal["cuda", "cpp", "python"]
Title = Annotated[str, Meta(max_length=200, pattern=r"\S")]
Prose = Annotated[str, Meta(max_length=4000, pattern=r"\S")]
Code = Annotated[str, Meta(max_length=200_000)]
Gain = Annotated[float, Meta(ge=-1, le=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]


class Refused(ValueError):
    """Memory does not accept this. The message is for the person who asked."""


class Applies(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Predicates on a situation. One that is left out does not restrict."""

    devices: list[Kind] = []
    languages: list[Language] = []
    operators: list[Family] = []
    alongside: list[Family] = []
    dtypes: list[Dtype] = []
    bottlenecks: list[Bottleneck] = []
    min_architecture: Count | None = None
    min_launches: Count | None = None
    min_registers: Count | None = None
    max_bandwidth_share: Share | None = None
    max_compute_share: Share | None = None
    spills: bool = False
    gradients: bool = False

    def listed(self) -> list[tuple[str, str]]:
        given = msgspec.to_builtins(self).items()
        return [
            (key.replace("_", " "), ", ".join(item) if isinstance(item, list) else str(item)) for key, item in given
        ]


class Content(Struct, frozen=True, forbid_unknown_fields=True):
    title: Title
    when: Prose
    steps: Annotated[list[Prose], Meta(min_length=1, max_length=50)]
    pitfalls: Annotated[list[Prose], Meta(max_length=50)] = []
    metric: Annotated[str, Meta(max_length=4000)] = ""
    prior: Gain = PRIOR
    applies: Applies = Applies()
    example: Code = ""
    syntax: Syntax = "python"  # Of the example.
    recipe: Code = ""

    def checked(self) -> "Content":
        return parse(msgspec.to_builtins(self))

    def as_text(self) -> str:
        """Every field, an item to a line, for comparing two wordings."""
        lines = [f"Title: {self.title}", f"When: {self.when}", *(f"Step: {step}" for step in self.steps)]
        lines += [*(f"Pitfall: {item}" for item in self.pitfalls), f"Metric: {self.metric}", f"Prior: {self.prior}"]
        lines += [f"Applies: {key} {value}" for key, value in self.applies.listed()]
        return "\n".join([*lines, f"Example ({self.syntax}):", self.example, "Recipe:", self.recipe])


class Conflict(Refused):
    def __init__(self, fields: list[str], theirs: Content, mine: Content) -> None:
        super().__init__(f"Someone else changed the same parts meanwhile: {', '.join(fields)}.")
        self.fields, self.theirs = fields, theirs
        self.mine = mine  # With those of their changes that do not clash.
        self.revision: int | None = None  # Where `theirs` is stored.


def parse(data: object) -> Content:
    """Valid content in one spelling, so that a trip through a form or a file is no change."""
    try:
        content = msgspec.convert(data, Content)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refused(f"This is not a valid strategy: {error}") from error
    lines = (content.title, content.when, content.metric, *content.steps, *content.pitfalls)
    check_text(*lines, content.example, content.recipe)
    choices = {
        key: sorted(set(item)) for key, item in structs.asdict(content.applies).items() if isinstance(item, list)
    }
    return structs.replace(
        content,
        **{field: _line(getattr(content, field)) for field in ("title", "when", "metric")},
        **{field: list(map(_line, getattr(content, field))) for field in ("steps", "pitfalls")},
        **{field: re.sub(r"\r\n?", "\n", getattr(content, field)) for field in ("example", "recipe")},
        applies=structs.replace(content.applies, **choices),
    )


def check_text(*texts: str) -> None:
    if any(storable(text) != text for text in texts):
        raise Refused("The text holds a NUL character or a lone surrogate, which cannot be stored.")


def storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")


def combine(base: Content | None, theirs: Content, mine: Content) -> Content:
    """Both sets of changes to `base`. Raises Conflict where they cannot both stand."""
    merged, clashes = {}, []
    for field in Content.__struct_fields__:
        old: Any = getattr(base, field, None)
        other, own = getattr(theirs, field), getattr(mine, field)
        if own in (old, other):
            merged[field] = other
        elif _extends(own, old):
            merged[field] = other + [item for item in own[len(old) :] if item not in other]
        elif _extends(other, old):
            merged[field] = own + [item for item in other[len(old) :] if item not in own]
        elif other != old:
            clashes.append(field)
    result = structs.replace(mine, **merged)
    if clashes:
        raise Conflict(clashes, theirs, result)
    return result


def _extends(new: Any, old: Any) -> bool:
    return isinstance(old, list) and new[: len(old)] == old


def _line(text: str) -> str:
    return " ".join(text.split())
