"""Tables and their figures, as text for a terminal."""


def format_table(rows: list[list[str]], names: int) -> list[str]:
    """The first `names` columns are text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[column]) if column < names else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        )
        for row in rows
    ]


def format_number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def format_percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def format_milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"
