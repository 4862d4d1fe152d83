"""Text from a log, made safe for a terminal."""


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and other invisible characters, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
