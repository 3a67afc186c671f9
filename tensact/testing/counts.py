"""Numbers of things, in words."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 leak" or "2,000 ops"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
