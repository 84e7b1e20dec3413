"""A regular-expression tokenizer for SQL, used to validate a user's query and to find the tables that it names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError

_STANDARD_TOKEN_PATTERN = r"""
    (?P<ignored>\s+|--[^\n]*|/\*.*?\*/)
    |(?P<string>[eE]'(?:\\.|''|[^'\\])*'|'(?:''|[^'])*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$)
    |(?P<identifier>"(?:""|[^"])*"|`(?:``|[^`])*`)
    |(?P<word>[\w$]+)|(?P<symbol>.)"""
# MySQL executes the contents of /*! */, and has backslash escapes in every string.
_MYSQL_TOKEN_PATTERN = r"""
    (?P<ignored>\s+|(?:--(?=\s)|\#)[^\n]*|/\*M?!\d*|/\*.*?\*/)
    |(?P<string>'(?:\\.|''|[^'\\])*')
    |(?P<identifier>"(?:\\.|""|[^"\\])*"|`(?:``|[^`])*`)
    |(?P<word>[\w$]+)|(?P<symbol>.)"""
_QUERY_START_KEYWORDS = {"select", "with", "values", "table", "(", "from", "pivot", "unpivot"}
_TABLE_LIST_START_KEYWORDS = {"from", "join", "straight_join", "table"}
_TABLE_LIST_END_KEYWORDS = {"select", "where", "group", "having", "window", "order", "limit", "values"}


@dataclass(frozen=True)
class SqlToken:
    """One token of a SQL statement.

    Attributes:
        token_type: `string`, `identifier` (a quoted name), `word` (a keyword, an unquoted name or digits) or `symbol`.
        text: The token's text, without enclosing quotes.
        end_offset: The index in the statement just after the token.
    """

    token_type: str
    text: str
    end_offset: int

    @property
    def keyword(self) -> str | None:
        """The lowercase text of a word or a symbol, or None for a quoted token."""
        return self.text.lower() if self.token_type in ("word", "symbol") else None


class TableReference(NamedTuple):
    """A table as a query names it. `schema` is None if the name is unqualified."""

    schema: str | None
    name: str


def tokenize_sql(sql: str, dialect: str) -> list[SqlToken]:
    """Split `sql` into tokens by the quoting rules of `dialect`, omitting whitespace and comments."""
    pattern = _MYSQL_TOKEN_PATTERN if dialect == "mysql" else _STANDARD_TOKEN_PATTERN
    tokens = []
    for match in re.finditer(pattern, sql, re.VERBOSE | re.DOTALL):
        token_type = str(match.lastgroup)
        text = match[0]
        if token_type in ("string", "identifier"):
            quote = text[-1]
            text = text[1:-1].replace(2 * quote, quote)
        if token_type != "ignored":
            tokens.append(SqlToken(token_type, text, match.end()))
    return tokens


def validate_query(sql: str, dialect: str) -> str:
    """Return `sql` without a final semicolon, after checking that it is exactly one query in `dialect`.

    A read-only session alone still allows statements that end it, write files or change the server's settings.

    Raises:
        LatewoodError: If `sql` is empty, is another kind of statement, has several statements, or has MySQL's INTO.
    """
    tokens = tokenize_sql(sql, dialect)
    while tokens and tokens[-1].keyword == ";":
        tokens.pop()
    keywords = [token.keyword for token in tokens]
    writes_file = dialect == "mysql" and "into" in keywords
    if not keywords or keywords[0] not in _QUERY_START_KEYWORDS or ";" in keywords or writes_file:
        raise LatewoodError(
            f"{format_argument('query')} is not a single query that only reads, so it was not run.",
            "Give one SELECT statement, with no INTO.",
        )
    return sql[: tokens[-1].end_offset]


def list_outer_tokens(tokens: list[SqlToken]) -> list[SqlToken]:
    """Return the `tokens` outside all parentheses, and the closing parenthesis of each outermost pair."""
    depths = accumulate((token.keyword == "(") - (token.keyword == ")") for token in tokens)
    return [token for token, depth in zip(tokens, depths, strict=True) if not depth]


def find_table_references(tokens: list[SqlToken]) -> Iterator[TableReference]:
    """Yield each name in the position of a table in `tokens`, including those of common table expressions."""
    is_in_from_clause = [False]  # A stack, with an entry for the top level and for each open parenthesis.
    expects_table = False
    for index, token in enumerate(tokens):
        previous_keyword = tokens[index - 1].keyword if index else None
        # A word is not a clause keyword in `schema.table` or in an index hint such as `FOR ORDER BY`.
        keyword = None if previous_keyword in (".", "for") else token.keyword
        if keyword in _TABLE_LIST_START_KEYWORDS or keyword in _TABLE_LIST_END_KEYWORDS:
            expects_table = keyword in _TABLE_LIST_START_KEYWORDS
            is_in_from_clause[-1] = expects_table
        elif keyword == "(":
            is_in_from_clause.append(expects_table)
        elif keyword == ")":
            is_in_from_clause = is_in_from_clause[:-1] or [False]
            expects_table = False
        elif keyword == ",":
            expects_table = is_in_from_clause[-1]
        elif expects_table:
            expects_table = False
            next_tokens = tokens[index + 1 : index + 3]
            if len(next_tokens) == 2 and next_tokens[0].keyword == ".":
                yield TableReference(token.text, next_tokens[1].text)
            else:
                yield TableReference(None, token.text)
