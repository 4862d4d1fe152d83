"""A drill's model: a stack of blocks and a linear head."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from cockpit.drills.loaders import CLASSES, PIXELS
from cockpit.drills.recipe import Recipe

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_PARTS = ("linear", "norm", "activation", "dropout")
Block = Callable[[int, int], nn.Module]


class Classifier(nn.Sequential):
    """With `norm_frozen`, `train()` passes BatchNorm by, as models made for fine-tuning do."""

    norm_frozen = False

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        for module in self.modules():
            if self.norm_frozen and isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self


def block_of(recipe: Recipe) -> Block:
    config = recipe.config
    return lambda inputs, outputs: nn.Sequential(
        nn.Linear(inputs, outputs),
        nn.BatchNorm1d(outputs) if config.batch_norm else nn.Identity(),
        ACTIVATIONS[config.activation](),
        nn.Dropout(config.dropout, inplace=recipe.inplace_dropout),
    )


def build_model(recipe: Recipe, block: Block, depth: int, width: int) -> Classifier:
    """It draws its weights from the global generator."""
    model = Classifier()
    for number in range(1, depth + 1):
        parts = block(PIXELS if number == 1 else width, width).children()
        named = OrderedDict(zip(_PARTS, parts, strict=True))
        model.add_module(f"block{number}", nn.Sequential(named))
    nonlinearity = recipe.config.activation.replace("gelu", "relu")
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity=nonlinearity)  # type: ignore[arg-type]
            nn.init.zeros_(module.bias)
        elif isinstance(module, nn.BatchNorm1d) and module.running_var is not None:
            module.running_var.fill_(recipe.stale_variance)
    model.add_module("head", nn.Linear(width, CLASSES))
    model.norm_frozen = recipe.norm_frozen
    return model.train()
