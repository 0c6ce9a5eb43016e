"""How large a document may be."""

MOST_FILE_BYTES = 200_000_000
# Of HTML, or of the XML in a Word file. Its tree takes many times as much memory.
MOST_MARKUP_BYTES = 30_000_000
# Of a PDF, without its pictures.
MOST_UNPACKED_BYTES = 500_000_000
MOST_PAGES = 10_000
MOST_CHARACTERS = 10_000_000


def require_within(limit: int, count: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"it is too large, with over {limit:,} {unit}. Split it into parts")
