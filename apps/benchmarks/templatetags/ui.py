"""Tags and filters that all pages share."""

import re
from datetime import datetime
from decimal import Decimal

from django import template
from django.contrib.humanize.templatetags.humanize import naturaltime
from django.template import RequestContext
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from apps.accounts.models import Role, User
from apps.benchmarks import highlighting
from apps.benchmarks.judge.verdict import KernelTime

register = template.Library()

NOTHING = "–"


@register.simple_tag
def code(source: str, language: str = "python", anchor: str = "", capped: bool = False) -> SafeString:
    """Numbered source. With `anchor="L"`, line 3 can be linked to as #L3."""
    row = '<tr><td class="no" data-n="{1}"></td><td>{2}</td></tr>'
    if anchor:
        row = (
            '<tr id="{0}{1}"><td class="no"><a href="#{0}{1}" tabindex="-1" aria-hidden="true" data-n="{1}"></a></td>'
            "<td>{2}</td></tr>"
        )
    rows = format_html_join("", row, ((anchor, *line) for line in enumerate(highlighting.lines(source, language), 1)))
    return _listing(rows, "capped" if capped else "")


@register.simple_tag
def diff(before: str, after: str, language: str = "python", capped: bool = False) -> SafeString:
    rows = format_html_join(
        "",
        '<tr class="{}"><td class="no" data-n="{}"></td><td class="no" data-n="{}"></td><td>{}</td></tr>',
        (
            (line.kind, line.before or "", line.after or "", line.html)
            for line in highlighting.diff(before, after, language)
        ),
    )
    return (
        _listing(rows, "diff capped" if capped else "diff")
        if rows
        else SafeString('<p class="empty">No difference.</p>')
    )


def _listing(rows: SafeString, style: str) -> SafeString:
    return format_html('<div class="code {}" tabindex="0"><table role="presentation">{}</table></div>', style, rows)


register.filter("highlighted_lines", highlighting.lines)


@register.simple_tag(takes_context=True)
def tab(context: RequestContext, url: str, label: str, exact: bool = False) -> SafeString:
    """A link that is marked on its own page and, unless `exact`, on the pages below it."""
    path = context.request.path
    here = path == url if exact else path.startswith(url)
    return format_html('<a href="{}"{}>{}</a>', url, SafeString(' aria-current="page"' if here else ""), label)


@register.filter
def has_role(user: User, role: str) -> bool:
    return user.is_authenticated and user.has_role(Role[role.upper()])


@register.filter
def speedup(ratio: float | None) -> str:
    return f"{ratio:,.2f}×" if ratio else NOTHING


@register.filter
def duration(ms: float | None) -> str:
    if not ms:
        return NOTHING
    value, unit = (ms * 1000, "µs") if ms < 0.9995 else (ms, "ms") if ms < 999.5 else (ms / 1000, "s")
    return f"{value:.3g}\N{NO-BREAK SPACE}{unit}" if value < 999.5 else f"{value:,.0f}\N{NO-BREAK SPACE}{unit}"


@register.filter
def elapsed(total: float) -> str:
    minutes, seconds = divmod(round(total), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


@register.filter
def percent(share: float | None) -> str:
    return f"{share:.0%}" if isinstance(share, float | int) else NOTHING


@register.filter
def occupancy(kernel: KernelTime) -> str:
    """As counted, or else as the profiler estimates it. Its estimate is 0 where it has none."""
    return percent(kernel.counters.get("occupancy_percent", 0) / 100 or kernel.occupancy or None)


@register.filter
def counted(kernels: list[KernelTime]) -> list[KernelTime]:
    return [kernel for kernel in kernels if kernel.counters]


@register.filter
def symbol(name: str) -> str:
    """A C++ kernel's name without the return type and namespaces, which would fill a narrow column."""
    return re.sub(r"(\b\w+|\(anonymous namespace\))::", "", name[5:]) if name.startswith("void ") else name


@register.filter
def dollars(amount: Decimal | float | None) -> str:
    return NOTHING if amount is None else f"${amount:,.{4 if 0 < amount < 0.1 else 2}f}"


@register.filter
def words(slug: str) -> str:
    return str(slug).replace("_", " ")


@register.filter
def ago(moment: datetime | None) -> str:
    if not moment:
        return NOTHING
    text = str(naturaltime(moment))
    if "," in text:
        text = text.partition(",")[0] + (" ago" if text.endswith("ago") else " from now")
    exact = f"{moment:%Y-%m-%d %H:%M:%S %Z}"
    return format_html('<time class="nowrap" datetime="{}" title="{}">{}</time>', moment.isoformat(), exact, text)
