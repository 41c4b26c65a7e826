"""Sizes and times as text, and Markdown tables."""

UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_size(text: str) -> int:
    """The bytes in `32`, `16K` or `4MiB`."""
    text = text.upper().removesuffix("B").removesuffix("I")
    size = int(text[:-1]) * UNITS[text[-1]] if text[-1:] in UNITS else int(text)
    if not 0 < size < 1 << 31:
        raise ValueError(text)
    return size


def size_text(size: int) -> str:
    for unit, factor in UNITS.items():
        if size % factor == 0:
            return f"{size // factor} {unit}iB"
    return f"{size} B"


def number_text(value: float) -> str:
    """Three digits or more, and no exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        first, *rest = zip(row, widths, strict=True)
        cells = [first[0].ljust(first[1]), *(text.rjust(width) for text, width in rest)]
        print(f"| {' | '.join(cells)} |")
    print()
