"""Print benchmark results as a Markdown table."""


def print_row(*values: object) -> None:
    print("|", " | ".join(map(str, values)), "|", flush=True)


def print_header(*headings: str) -> None:
    print_row(*headings)
    print("|---" * len(headings) + "|")
