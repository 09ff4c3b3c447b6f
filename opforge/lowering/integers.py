"""Index arithmetic as text, less the terms that a plan makes idle. Templates use these as filters.

They add no parentheses: the caller gives operands that bind tightly enough.
"""

from typing import TypeAlias

Term: TypeAlias = str | int


def plus(*terms: Term) -> Term:
    return " + ".join(str(term) for term in terms if term != 0) or 0


def times(*factors: Term) -> Term:
    return 0 if 0 in factors else " * ".join(str(each) for each in factors if str(each) != "1") or 1


def over(term: Term, divisor: Term) -> Term:
    return term if divisor == 1 or term == 0 else f"{term} / {divisor}"


def modulo(term: Term, divisor: Term) -> Term:
    return 0 if divisor == 1 or term == 0 else f"{term} % {divisor}"


def grouped(term: Term) -> Term:
    """In parentheses, if it is a sum."""
    return f"({term})" if " + " in str(term) else term
