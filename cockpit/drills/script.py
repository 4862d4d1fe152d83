"""Write a recipe as the script that `inspect_code` shows, and read repairs of it. None is run."""

import ast
import re
from dataclasses import asdict, replace
from itertools import product
from typing import NamedTuple

from cockpit.drills.recipe import (
    EPOCHS,
    HEADERS,
    OPTIMIZERS,
    DrillError,
    Loop,
    Recipe,
    Statement,
    quoted,
)

LONGEST_REPLACEMENT, _LONGEST_LOOP = 2000, 24
# Far deeper than any repair, and far from the limits of the code that walks a tree.
_DEEPEST = 20

_SET_UP = f"""
def block(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, outputs),
        nn.BatchNorm1d(outputs) if batch_norm else nn.Identity(),
        ACTIVATIONS[activation](),
        nn.Dropout(dropout{{inplace}}),
    )

train_loader, val_loader = make_loaders(batch_size)
model = build_model(block, num_layers, hidden_dim)
criterion = nn.CrossEntropyLoss()
optimizer = optim.{{optimizer}}(
    model.parameters(),
    lr=learning_rate, {{momentum}}weight_decay=weight_decay,
)
scheduler = StepLR(optimizer, scheduler_step_size, scheduler_gamma)
epochs, val_losses = {EPOCHS}, []
"""


class ScriptLine(NamedTuple):
    """A line's text, and what `fix_code` changes there, if anything."""

    text: str
    is_setting: bool = False
    is_dropout: bool = False
    loop_index: int | None = None


def script_lines(recipe: Recipe) -> list[ScriptLine]:
    optimizer, has_momentum = OPTIMIZERS[recipe.optimizer]
    set_up = _SET_UP.format(
        inplace=", inplace=True" * recipe.inplace_dropout,
        optimizer=optimizer,
        momentum="momentum=momentum, " * has_momentum,
    )
    settings = (f"{k} = {value!r}".replace("'", '"') for k, value in asdict(recipe.config).items())
    loop = ("    " * depth + statement.value for depth, statement in recipe.loop.lines)
    return [
        *(ScriptLine(text, is_setting=True) for text in settings),
        *(ScriptLine(text, is_dropout="nn.Dropout" in text) for text in set_up.split("\n")),
        *(ScriptLine(text, loop_index=index) for index, text in enumerate(loop)),
    ]


def script(recipe: Recipe) -> str:
    return "\n".join(line.text for line in script_lines(recipe))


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


_LOSS_FUNCTIONS = (
    "criterion",
    "F.cross_entropy",
    "nn.functional.cross_entropy",
    "nn.CrossEntropyLoss()",
)
_LOSSES = [
    f"{function}({arguments})"
    for function, output in product(_LOSS_FUNCTIONS, ("output", "model(batch_x)"))
    for arguments in (
        f"{output}, batch_y",
        f"{output}, target=batch_y",
        f"input={output}, target=batch_y",
    )
]
_NEEDS_GRAD = (".requires_grad_()", ".requires_grad_(True)")
_OTHER_SPELLINGS = {
    Statement.TRAIN: [
        f"{assigned}model.train({mode})"
        for assigned, mode in product(("", "model = "), ("", "True", "mode=True"))
    ],
    Statement.EVAL: ["model = model.eval()", "model.train(False)", "model.train(mode=False)"],
    Statement.ZERO_GRAD: [
        f"{owner}.zero_grad({how})"
        for owner, how in product(
            ("optimizer", "model"), ("", "True", "False", "set_to_none=True", "set_to_none=False")
        )
    ],
    Statement.LOSS: [
        f"loss = {loss}{ending}" for loss, ending in product(_LOSSES, ("", ".mean()", *_NEEDS_GRAD))
    ],
    Statement.DETACHED_LOSS: [
        f"loss = {loss}.detach(){ending}" for loss, ending in product(_LOSSES, _NEEDS_GRAD)
    ],
    Statement.CLIP: [
        f"nn.utils.clip_grad_norm_(model.parameters(), {norm})"
        for norm in ("1", "max_norm=1", "max_norm=1.0")
    ],
}
_CLEARED_BY_HAND = re.compile(r"^for (\w+) in model\.parameters\(\):\s+(pass\n)?\1\.grad = None$")
_DROPOUT = re.compile(
    r"nn\.Dropout\((?:p=)?(?P<rate>dropout|[\d.]+)?(?:, )?"
    r"(?:inplace=)?(?P<inplace>True|False)?(?:, p=(?P<late_rate>dropout|[\d.]+))?\)"
)


def _normal_form(statement: ast.AST) -> str:
    try:
        return re.sub(r"\btorch\.nn\.", "nn.", ast.unparse(statement))
    except ValueError:  # Some f-strings can be read, but not written.
        raise NotARepair("it is not among the statements that a drill knows") from None


_KNOWN = {
    _normal_form(parse_statements(text)[0]): statement
    for statement in Statement
    for text in (statement.value, *_OTHER_SPELLINGS.get(statement, ()))
}


def repaired(recipe: Recipe, number: int, replacement: str) -> Recipe:
    """The recipe whose script has `replacement` in place of line `number`.

    Raises:
        NotARepair: The replacement is not known, or the script would not run with it.
    """
    line = script_lines(recipe)[number - 1]
    statements = [s for s in parse_statements(replacement) if not isinstance(s, ast.Pass)]
    if line.loop_index is not None:
        loop = recipe.loop.edited(line.loop_index, *_recognised(statements))
        _check_runs(loop)
        return replace(recipe, loop=loop)
    if line.is_dropout:
        return _with_dropout(recipe, statements)
    if line.is_setting:
        return _with_setting(recipe, line.text.partition(" ")[0], statements)
    raise NotARepair("only the settings, the dropout layer and the loop can be edited")


def _recognised(statements: list[ast.stmt]) -> list[Statement]:
    texts, found = [_normal_form(statement) for statement in statements], []
    while texts:
        if texts[0] in _KNOWN:
            found.append(_KNOWN[texts.pop(0)])
            continue
        # On two lines, this loop's body was parsed as a statement of its own.
        length = next((n for n in (1, 2) if _CLEARED_BY_HAND.match("\n".join(texts[:n]))), None)
        if length is None:
            raise NotARepair(f"{quoted(texts[0])} is not among the statements that a drill knows")
        found.append(Statement.ZERO_GRAD)
        del texts[:length]
    return found


def _check_runs(loop: Loop) -> None:
    if len(loop.lines) > _LONGEST_LOOP:
        raise NotARepair(f"the loop would have more than {_LONGEST_LOOP} lines")
    skeleton = [
        *enumerate(HEADERS),
        *((3, part) for part in (Statement.FORWARD, Statement.LOSS, Statement.BACKWARD)),
        (1, Statement.VALIDATE),
    ]
    lines = [
        (depth, Statement.LOSS if statement is Statement.DETACHED_LOSS else statement)
        for depth, statement in loop.lines
    ]
    needed = {statement for _, statement in skeleton}
    if [line for line in lines if line[1] in needed] != skeleton:
        raise NotARepair(
            "the loop needs its three headers, one forward pass, one loss, one backward pass and "
            "one validation, in this order"
        )
    after_validation = loop.index(Statement.VALIDATE) + 1
    if any(statement is Statement.STOP_EARLY for _, statement in lines[:after_validation]):
        raise NotARepair("early stopping needs a validation loss first")


def _with_dropout(recipe: Recipe, statements: list[ast.stmt]) -> Recipe:
    # With its comma, the line is a tuple.
    text = re.sub(r"^\((.*),\)$", r"\1", "; ".join(map(_normal_form, statements)))
    if text in ("", "nn.Identity()"):
        text = "nn.Dropout(0)"
    if (match := _DROPOUT.fullmatch(text)) is None:
        raise NotARepair("this line takes nn.Dropout, nn.Identity or nothing")
    rate = match["rate"] or match["late_rate"] or "0.5"
    if rate != "dropout":
        recipe = _with_setting(recipe, "dropout", parse_statements(f"dropout = {rate}"))
    return replace(recipe, inplace_dropout=match["inplace"] == "True")


def _with_setting(recipe: Recipe, name: str, statements: list[ast.stmt]) -> Recipe:
    match statements:
        case [ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=value))] if (
            target == name
        ):
            try:
                return replace(recipe, config=recipe.config.changed(name, value))
            except DrillError as error:
                raise NotARepair(str(error)) from None
    raise NotARepair(f"this line takes `{name} = ` and a constant")
