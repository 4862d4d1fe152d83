"""Write a recipe as the Python script that `inspect_code` shows."""

from dataclasses import asdict
from typing import NamedTuple

from cockpit.drills.recipe import EPOCHS, OPTIMIZERS, Recipe


class ScriptLine(NamedTuple):
    """A line's text, and what `fix_code` changes there, if anything."""

    text: str
    is_setting: bool = False
    is_dropout: bool = False
    loop_index: int | None = None


def script_lines(recipe: Recipe) -> list[ScriptLine]:
    optimizer, has_momentum = OPTIMIZERS[recipe.optimizer]
    momentum = "momentum=momentum, " * has_momentum
    inplace = ", inplace=True" * recipe.inplace_dropout
    return [
        *(
            ScriptLine(f"{name} = {value!r}".replace("'", '"'), is_setting=True)
            for name, value in asdict(recipe.config).items()
        ),
        *_fixed(
            "",
            "def block(inputs, outputs):",
            "    return nn.Sequential(",
            "        nn.Linear(inputs, outputs),",
            "        nn.BatchNorm1d(outputs) if batch_norm else nn.Identity(),",
            "        ACTIVATIONS[activation](),",
        ),
        ScriptLine(f"        nn.Dropout(dropout{inplace}),", is_dropout=True),
        *_fixed(
            "    )",
            "",
            "train_loader, val_loader = make_loaders(batch_size)",
            "model = build_model(block, num_layers, hidden_dim)",
            "criterion = nn.CrossEntropyLoss()",
            f"optimizer = optim.{optimizer}(",
            "    model.parameters(),",
            f"    lr=learning_rate, {momentum}weight_decay=weight_decay,",
            ")",
            "scheduler = StepLR(optimizer, scheduler_step_size, scheduler_gamma)",
            f"epochs, val_losses = {EPOCHS}, []",
            "",
        ),
        *(
            ScriptLine("    " * line.depth + line.statement.value, loop_index=index)
            for index, line in enumerate(recipe.loop.lines)
        ),
    ]


def script(recipe: Recipe) -> str:
    return "\n".join(line.text for line in script_lines(recipe))


def _fixed(*texts: str) -> list[ScriptLine]:
    return [ScriptLine(text) for text in texts]
