"""Numbers of things, in words."""


def counted(count: int, noun: str) -> str:
    """Such as "1 leak" or "2,000 ops"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
