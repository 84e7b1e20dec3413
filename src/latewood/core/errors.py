"""`LatewoodError`, the exception for invalid input, and builders for its common messages."""

from collections.abc import Iterable
from difflib import get_close_matches

from latewood.core.passwords import redact_message


class LatewoodError(ValueError):
    """An error in the user's data or arguments. Passwords in its message are redacted.

    Attributes:
        problem: One line that says what is wrong.
        remedy: One line that says how to fix it.
    """

    def __init__(self, problem: str, remedy: str) -> None:
        # A message may quote a URL or a connection string that was passed in place of a path or a name.
        self.problem = redact_message(problem)
        self.remedy = redact_message(remedy)
        super().__init__(self.problem, self.remedy)

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}"


def format_quoted_names(names: Iterable[object], max_count: int = 8) -> str:
    """Format up to `max_count` of `names` for a message, and count the rest: `"a", "b" and 3 more`."""
    quoted_names = [f'"{name}"' for name in names]
    omitted_count = len(quoted_names) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def make_unknown_name_error(noun: str, name: str, valid_names: Iterable[str]) -> LatewoodError:
    """Return an error that suggests the closest of `valid_names`, or lists them if none is close.

    Args:
        noun: What `name` should refer to, such as "column" or "metric".
        name: The name that was not found.
        valid_names: The names that exist. Case is ignored in the search for a suggestion.
    """
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    close_matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    if close_matches:
        remedy = f'Did you mean "{names_by_casefold[close_matches[0]]}"?'
    else:
        remedy = f"Choose from {format_quoted_names(names_by_casefold.values(), max_count=20)}."
    return LatewoodError(f'there is no {noun} "{name}".', remedy)


def make_missing_extra_error(extra: str) -> LatewoodError:
    """Return an error that says how to install `extra`, a group of optional dependencies."""
    return LatewoodError(
        f'this needs the "{extra}" extra, which is not installed.',
        f'In the latewood checkout, run: pip install ".[{extra}]"',
    )
