"""What compiled code does, apart from its comments, docstrings, layout and file.

The source would not do: a notebook's is not sent to a sweep's processes, and a file may have been
edited since it was imported.
"""

import dis
from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Whether these occur depends on the line breaks, or on what else a notebook's cell holds.
_LAYOUT = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"})
_ABOUT_A_CLASS = ("__doc__", "__firstlineno__", "__qualname__")
_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_SIGNATURE_FLAGS = 0x0C  # *args and **kwargs


class Bytecode(NamedTuple):
    """Of a function and all that is defined inside it.

    Attributes:
        variables: Those from outside that it reads. Each has the keys that it is indexed with,
            as in `CONFIG["width"]`, and None among them if it is used in any other way.
        attributes: The names that follow a dot or an `import`.
        imports: The modules, each with its number of leading dots.
    """

    operations: tuple[Any, ...]
    variables: dict[str, set[str | None]]
    attributes: set[str]
    imports: list[tuple[str, int]]


@lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT]
    offsets = [step.offset for step in steps]
    count = code.co_argcount + code.co_kwonlyargcount
    operations: list[Any] = [code.co_varnames[:count], code.co_flags & _SIGNATURE_FLAGS]
    variables: dict[str, set[str | None]] = defaultdict(set)
    attributes: set[str] = set()
    imports: list[tuple[str, int]] = []
    for index, step in enumerate(steps):
        name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        following = steps[index + 1 : index + 3]
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            value = bisect_left(offsets, value)
        elif isinstance(value, CodeType):
            inner = read_bytecode(value)
            value = inner.operations
            for variable, keys in inner.variables.items():
                variables[variable] |= keys
            attributes |= inner.attributes
            imports += inner.imports
        elif name in _READS:
            variables[value].add(_constant_key(following))
        elif name in ("LOAD_ATTR", "IMPORT_FROM"):
            attributes.add(value)
        elif name == "IMPORT_NAME":
            imports.append((value, steps[index - 2].argval))
        elif following and following[0].opname == "STORE_NAME":
            value = None if following[0].argval in _ABOUT_A_CLASS else value
        operations.append((name, value))
    outer = {name: keys for name, keys in variables.items() if name not in code.co_cellvars}
    return Bytecode(tuple(operations), outer, attributes, imports)


def _constant_key(following: list[dis.Instruction]) -> str | None:
    if len(following) < 2 or following[0].opname != "LOAD_CONST":
        return None
    key, use = following
    is_index = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
    return key.argval if is_index and type(key.argval) is str else None
