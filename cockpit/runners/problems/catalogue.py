"""The built-in problems. All but the digits and `text_*` are those of DeepOBS.

Schneider, Balles and Hennig (2019), DeepOBS: A Deep Learning Optimizer Benchmark Suite.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.functional import mse_loss

from cockpit.runners.problems import analytic, images, text
from cockpit.runners.problems import image_networks as nets
from cockpit.runners.problems.batches import Data
from cockpit.runners.problems.problem import Problem, top1_accuracy

# By the start of a problem's name: the data set's own name, and its loader.
_DATA: dict[str, tuple[str, Callable[[Path], Data]]] = {
    "quadratic": ("generated", analytic.quadratic_data),
    "two_d": ("generated", analytic.two_d_data),
    "digits": ("digits", images.digits),
    "mnist": ("MNIST", images.MNIST.load),
    "fmnist": ("Fashion-MNIST", images.FASHION_MNIST.load),
    "cifar10": ("CIFAR-10", images.CIFAR10.load),
    "cifar100": ("CIFAR-100", images.CIFAR100.load),
    "svhn": ("SVHN", images.SVHN.load),
    "tolstoi": ("War and Peace", text.tolstoi),
    "text": ("any text file", text.any_text),
}


def _model(network: Callable[..., nn.Module], description: str, **rest: Any) -> dict[str, Any]:
    return {"network": network, "description": description, "l2_reg": None, **rest}


def _two_d(surface: analytic.Surface, start: tuple[float, float], name: str) -> dict[str, Any]:
    network = partial(analytic.NoisySurface, surface, start)
    return _model(
        network, f"{name} function of two variables, with noise", loss=analytic.output_as_loss
    )


_SEQUENCES = {"loss": text.sequence_cross_entropy, "accuracy": top1_accuracy}
_MODELS = {
    "deep": _model(analytic.deep_quadratic, "Quadratic with a deep net's spectrum", loss=mse_loss),
    "branin": _two_d(analytic.branin, (2.5, 12.5), "Branin's"),
    "beale": _two_d(analytic.beale, (-4.5, 4.5), "Beale's"),
    "rosenbrock": _two_d(analytic.rosenbrock, (-0.5, 1.5), "Rosenbrock's"),
    "logreg": _model(nets.logistic_regression, "Logistic regression"),
    "mlp": _model(nets.mlp, "Four dense layers"),
    "2c2d": _model(nets.two_conv_two_dense, "Two convolutions, two dense layers"),
    "vae": _model(nets.VAE, "Variational autoencoder", loss=nets.negative_elbo),
    "3c3d": _model(
        nets.three_conv_three_dense, "Three convolutions, three dense layers", l2_reg=2e-3
    ),
    "vgg16": _model(partial(nets.vgg, 16), "VGG16 on upsampled images", l2_reg=5e-4),
    "vgg19": _model(partial(nets.vgg, 19), "VGG19 on upsampled images", l2_reg=5e-4),
    "allcnnc": _model(nets.all_cnn_c, "All-CNN-C", l2_reg=5e-4),
    "wrn164": _model(partial(nets.wide_resnet, 16, 4), "Wide ResNet 16-4", l2_reg=5e-4),
    "wrn404": _model(partial(nets.wide_resnet, 40, 4), "Wide ResNet 40-4", l2_reg=5e-4),
    "char_rnn": _model(text.CharRNN, "Two-layer character LSTM", recurrent=True, **_SEQUENCES),
    "gpt": _model(text.GPT, "Four-layer character GPT", l2_reg=0.0, **_SEQUENCES),
}


def _problem(
    source: str,
    model: str,
    parameters: int | None,
    batch_size: int | None = None,
    num_epochs: int | None = None,
    **changes: Any,
) -> Problem:
    dataset, load = _DATA[source]
    fields = {"data": load, **_MODELS.get(model, {}), **changes}
    if source == "cifar100":
        fields["network"] = partial(fields["network"], classes=100)
    return Problem(
        f"{source}_{model}",
        dataset=dataset,
        parameters=parameters,
        batch_size=batch_size,
        num_epochs=num_epochs,
        **fields,
    )


_SMALL_MLP = _model(nets.small_mlp, "Three small dense layers", l2_reg=0.0)
_SMALL_CNN = _model(nets.small_cnn, "Two small convolutions, two dense layers", l2_reg=0.0)

BUILT_IN = (
    _problem("quadratic", "deep", 100, 128, 100),
    _problem("two_d", "branin", 2),
    _problem("two_d", "beale", 2),
    _problem("two_d", "rosenbrock", 2),
    _problem("digits", "mlp", 17_226, 64, 20, **_SMALL_MLP),
    _problem("digits", "cnn", 13_706, 64, 20, **_SMALL_CNN),
    _problem("mnist", "logreg", 7_850, 128, 50),
    _problem("mnist", "mlp", 1_336_610, 128, 100),
    _problem("mnist", "2c2d", 3_274_634, 128, 100),
    _problem("mnist", "vae", 10_151_489, 64, 50, data=images.MNIST.load_unlabelled),
    _problem("fmnist", "logreg", 7_850, 128, 50),
    _problem("fmnist", "mlp", 1_336_610, 128, 100),
    _problem("fmnist", "2c2d", 3_274_634, 128, 100),
    _problem("fmnist", "vae", 10_151_489, 64, 100, data=images.FASHION_MNIST.load_unlabelled),
    _problem("cifar10", "3c3d", 895_210, 128, 100),
    _problem("cifar10", "vgg16", 134_301_514),
    _problem("cifar10", "vgg19", 139_611_210),
    _problem("cifar100", "3c3d", 918_340),
    _problem("cifar100", "vgg16", 134_670_244),
    _problem("cifar100", "vgg19", 139_979_940),
    _problem("cifar100", "allcnnc", 1_387_108, 256, 350),
    _problem("cifar100", "wrn164", 2_772_020, 128, 160),
    _problem("cifar100", "wrn404", 8_972_340, 128, 160),
    _problem("svhn", "3c3d", 895_210, 128, 100),
    _problem("svhn", "wrn164", 2_748_890, 128, 160),
    _problem("tolstoi", "char_rnn", 285_523, 50, 200),
    _problem("text", "char_rnn", None, 50, 20),
    _problem("text", "gpt", None, 32, 20),
)
