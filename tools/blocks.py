"""The code blocks of the Markdown pages."""

import re
import shlex
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

_BLOCK = re.compile(
    r"^(?: *<!-- not run: (?P<reason>.+) -->\n)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>(?:.*\n)*?)(?P=indent)```$",
    re.MULTILINE,
)


class Block(NamedTuple):
    """`reason` is that of a `<!-- not run: ... -->` in the line before it."""

    page: Path
    line: int
    language: str
    code: str
    reason: str | None

    def commands(self) -> list[list[str]]:
        """The words of each command, without comments."""
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        parts = (part for line in lines for part in line.split(" && "))
        return [words for part in parts if (words := shlex.split(part, comments=True))]

    def apply_to(self, file: Path) -> None:
        """Make the change that a `diff` block shows."""
        before, after = (
            "".join(line[1:] + "\n" for line in self.code.splitlines() if line[:1] != other)
            for other in "+-"
        )
        if (text := file.read_text(encoding="utf-8")).count(before) != 1:
            raise ValueError(f"{self.page.name}:{self.line}: these lines are not in {file} once")
        file.write_text(text.replace(before, after), encoding="utf-8")


def blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            page,
            text.count("\n", 0, found.start("code")) + 1,
            found["language"],
            found["code"] if found["language"] == "diff" else dedent(found["code"]),
            found["reason"],
        )
        for found in _BLOCK.finditer(text)
    ]
