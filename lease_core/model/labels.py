"""Node labels, and the selectors that requests put on them."""

import functools
import re

from lease_core.names import check_pairs, check_text

# A mapping as sorted pairs, so that what holds it can be hashed.
Pairs = tuple[tuple[str, str], ...]

_VALUE = r"[^\s!(),](?:[^(),]*[^\s(),])?"
_SELECTOR = re.compile(rf"(!?)\s*(?:in\s*\((\s*{_VALUE}\s*(?:,\s*{_VALUE}\s*)*)\)|({_VALUE}))")


def check_labels(labels: object) -> Pairs:
    pairs = tuple(sorted(check_pairs("labels", labels).items()))
    for key, value in pairs:
        if not re.fullmatch(_VALUE, check_text(f"label {key!r}", value)):
            raise ValueError(f"label {key!r} needs a value without '(', ')', ',' or a leading '!', not {value!r}")
    return pairs


def check_selectors(selectors: object) -> Pairs:
    pairs = tuple(sorted(check_pairs("labels", selectors).items()))
    for key, selector in pairs:
        _parse(check_text(f"the selector for label {key!r}", selector))
    return pairs


def unmatched(selectors: Pairs, labels: Pairs) -> list[str]:
    """The selectors that the labels fail, as `key=selector`."""
    if not selectors:
        return []
    have = dict(labels)
    failed = []
    for key, selector in selectors:
        negated, values = _parse(selector)
        if (have.get(key) in values) == negated:
            failed.append(f"{key}={selector}")
    return failed


@functools.lru_cache(maxsize=1024)
def _parse(selector: str) -> tuple[bool, frozenset[str]]:
    match = _SELECTOR.fullmatch(selector.strip())
    if not match:
        raise ValueError(f"a label selector is 'v', '!v', 'in(a,b)' or '!in(a,b)', not {selector!r}")
    negation, several, one = match.groups()
    return bool(negation), frozenset(value.strip() for value in (several or one).split(","))
