"""Turn a client's code into syntax trees. Nothing here, or anywhere, runs it."""

import ast
import re

LONGEST_REPLACEMENT = 2000
# Far deeper than any repair, and far from the limits of the code that walks a tree.
_DEEPEST = 20


class NotARepair(Exception):
    """The code is left as it was. The message says why."""


def parse_statements(code: str) -> list[ast.stmt]:
    """The statements in order, whatever their indentation. A header comes with an empty block."""
    statements: list[ast.stmt] = []
    pending: list[str] = []
    for line in re.split(r"\r\n|\r|\n", code):
        pending.append(line.strip())
        text = "\n".join(pending)
        tree = _parsed(text) or _parsed(f"{text}\n pass")
        if tree is not None:
            statements += tree.body
            pending = []
    if pending:
        raise NotARepair("it is not valid Python")
    if any(map(_is_too_deep, statements)):
        raise NotARepair("it is nested too deeply")
    return statements


def _parsed(text: str) -> ast.Module | None:
    if text.endswith("\\"):
        return None
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_too_deep(statement: ast.stmt) -> bool:
    level: list[ast.AST] = [statement]
    for _ in range(_DEEPEST):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)
