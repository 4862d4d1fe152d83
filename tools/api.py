"""Draw docs/api.md, the pinned signatures and the code's texts in the docs: `make api`."""

from collections.abc import Iterator
from textwrap import dedent
from typing import Any

from tools import texts
from tools.public import MODULES, ROOT, members, module, parameters, public

REFERENCE, PINS = ROOT / "docs" / "api.md", ROOT / "tests" / "public_api.txt"
_WIDTH = 100


def pins() -> str:
    lines = []
    for path in MODULES:
        for name, item in public(path).items():
            lines.append(_pin(f"{path}.{name}", item))
            for member in members(item, inherited=False) if item.is_class else ():
                lines.append(_pin(f"{path}.{name}.{member.name}", member))
    return "".join(f"{line}\n" for line in sorted(lines))


def _pin(path: str, item: Any) -> str:
    return path if item.is_attribute else f"{path}({', '.join(parameters(item, typed=False))})"


def reference() -> str:
    contents = " · ".join(f"[{path}](#{path.replace('.', '')})" for path in MODULES)
    blocks = ["# API reference", "Drawn from the docstrings by `make api`.", contents]
    homes: dict[str, str] = {}
    for path in MODULES:
        blocks += [f"## {path}", *_prose(module(path))]
        items = public(path)
        if again := [f"`{homes[item.path]}`" for item in items.values() if item.path in homes]:
            blocks.append(f"Also here: {', '.join(again)}.")
        for name, item in items.items():
            if homes.setdefault(item.path, f"{path}.{name}") == f"{path}.{name}":
                blocks += _entry(name, item, "###")
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, item: Any, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    if not item.is_attribute:
        yield f"```python\n{_signature(name, item)}\n```"
    yield from _prose(item)
    for member in members(item, inherited=False) if item.is_class else ():
        if member.docstring:
            yield from _entry(f"{name}.{member.name}", member, "####")


def _signature(name: str, item: Any) -> str:
    listed = parameters(item, typed=True)
    result = f" -> {item.returns}" if item.is_function and item.returns else ""
    if len(line := f"{name}({', '.join(listed)}){result}") <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {text}," for text in listed), f"){result}"])


def _prose(item: Any) -> Iterator[str]:
    for section in item.docstring.parse("google", warnings=False) if item.docstring else ():
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "admonition":
            is_code = value.annotation == "example"
            yield f"```python\n{dedent(value.contents)}\n```" if is_code else value.contents
        elif kind == "examples":
            yield from (f"```python\n{text}\n```" for _, text in value)
        else:
            yield "\n".join([f"{kind.capitalize()}:", "", *map(_item, value)])


def _item(entry: Any) -> str:
    name = getattr(entry, "name", "") or entry.annotation
    return f"- {f'`{name}`: ' if name else ''}{' '.join(entry.description.split())}"


if __name__ == "__main__":
    for file, text in {REFERENCE: reference(), PINS: pins(), **texts.pages()}.items():
        file.write_text(text, encoding="utf-8")
