"""Numbers as a sheet shows them, under formats such as ``000``, ``0.0%`` or ``"yes";;"no"``."""

import functools
import itertools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]|<=|>=|<>) *(-?\d+\.?\d*)\]")
_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_DIGITS = ("0", "#", "?")
_MAX_LENGTH = 255  # Excel's own limit on a format
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)


def shown(number: float, code: str) -> str:
    """``number`` in the format ``code``. Fractions and exponents give the plain number."""
    plain = repr(number).removesuffix(".0")
    if len(code) > _MAX_LENGTH or not abs(number) < 1e21:
        return plain
    tokens, sign = _section(number, _sections(code))
    if "E" in tokens or "e" in tokens or ("/" in tokens and "?" in tokens):
        return plain
    size = abs(Decimal(plain)).scaleb(2 * tokens.count("%"))
    if any(token in _DIGITS for token in tokens):
        text = _with_digits(size, tokens)
    else:
        general = plain.removeprefix("-")
        text = "".join(general if x.lower() in ("general", "@") else _literal(x) for x in tokens)
    return sign + text.strip() if text.strip() else plain


@functools.lru_cache(1024)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]  # a fourth is for text


def _section(number: float, sections: list[list[str]]) -> tuple[list[str], str]:
    """The part of the format that is for ``number``, and the sign that goes before it."""
    sign = "-" * (number < 0)
    conditions = [next(filter(None, map(_CONDITION.fullmatch, own)), None) for own in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](number, float(condition[2])):
                return tokens, sign
        return [], sign
    if number < 0 and len(sections) > 1:
        return sections[1], ""
    return sections[2 if number == 0 and len(sections) > 2 else 0], sign


def _with_digits(size: Decimal, tokens: list[str]) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    last = max(i for i, token in enumerate(tokens) if token in _DIGITS)
    thousands = len(list(itertools.takewhile(",".__eq__, tokens[last + 1 :])))
    places = [token for token in tokens[point:] if token in _DIGITS]
    rounded = size.scaleb(-3 * thousands).quantize(Decimal(1).scaleb(-len(places)), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")

    whole = whole.lstrip("0").zfill(tokens[:point].count("0"))
    if "," in tokens[: min(point, last)]:
        whole = re.sub(r"\B(?=(\d{3})+$)", ",", whole)
    parts = [_literal(token) for token in tokens]
    slots = [i for i, token in enumerate(tokens[:point]) if token in _DIGITS]
    for i in reversed(slots[1:]):
        parts[i] = whole[-1:]
        whole = whole[:-1]
    if slots:
        parts[slots[0]] = whole  # the first place takes all the digits that are left
    else:
        parts[point] = whole + "."

    digits = iter(fraction.rstrip("0").ljust(places.count("0"), "0"))
    for i in range(point, len(tokens)):
        if tokens[i] in _DIGITS:
            parts[i] = next(digits, "")
    return "".join(parts)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, and then its locale
        return token[2:-1].partition("-")[0]
    if token == "," or token[0] in "_*[":  # grouping, padding, a colour or a condition
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]
