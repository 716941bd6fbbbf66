"""Shows text that comes from a user or another machine."""


def plain(value: object) -> str:
    """With escapes for whatever could move the cursor, change colours or reorder the line."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
