"""A sentence on how to read each instrument. `make api` copies them into docs/instruments.md."""

import re

from cockpit.instruments import Instrument, PerTensorGauge
from cockpit.instruments.layers import ActivationGauge

_NOISE = "The gradient's standard error over its length: above 1, noise exceeds the signal."
_TIC = "Gradient noise against curvature, a proxy for the generalisation gap: follow its trend."
_TUNING = "A line for each optimizer: if its best rate lies at an end, widen the grid."

_BY_NAME = {
    "alpha": "Where steps land on the local parabola: well below 0 they are too short, and "
    "beyond 1 they raise the loss.",
    "d2init": "Large updates with a flat distance bounce in place; if both are flat and the "
    "updates small, training has stopped.",
    "grad_norm": "Steady growth announces divergence; a collapse while the loss is high points to "
    "a plateau or to dead units.",
    "norm_test": "The arrow is the gradient and the circle its noise: once that reaches past the "
    "tail, a larger batch would help.",
    "hist_1d": "A very wide range suggests unscaled inputs, and a lone bar at zero vanishing "
    "gradients.",
    "hist_2d": "Shows which weights get gradient: a thin upright stripe means that few get any.",
    "max_ev": "The sharpest direction: plain gradient descent is unstable along it above "
    "2 / learning rate.",
    "trace": "The sum of all eigenvalues: close to the top one, few directions hold the curvature.",
    "tic_diag": _TIC,
    "learning_rate": "Check it against the schedule you meant: it should not collapse while the "
    "loss is still high.",
    "mini_batch_loss": "It should fall; a validation loss that rises while the training loss "
    "falls is overfitting.",
    "train_accuracy": "A gap that widens between training and validation is overfitting.",
    "mean_gsnr": "Each parameter's signal over its noise, averaged: it falls as samples come to "
    "disagree.",
    "cabs": "A suggested batch size for plain SGD: far above yours, the steps are mostly noise.",
    "early_stopping": "Above 0, noise alone can explain the gradient.",
    "noise_scale": "The batch size beyond which larger batches gain little. ▲ is a lower bound.",
    "top_samples": "The samples with the largest gradients: check the labels of those that stand "
    "out.",
    "batch_sharpness": "The curvature along the gradient: under plain SGD it rises to the order "
    "of 2 / learning rate.",
    "stability": "The top eigenvalue over the optimizer's limit: healthy runs sit near 1, and far "
    "below it the rate could be higher.",
    "spectrum": "Expect a bulk near zero and a few outliers; large negative ones mean a saddle.",
    "params": "The parameters themselves: a zigzag means that the steps are too long.",
    "tensors:grad_norm": "Look for tensors that lie orders of magnitude from their neighbours.",
    "tensors:update_ratio": "How much one step changes each tensor: 10⁻³ to 10⁻² is usual, and "
    "zero means frozen.",
    "tensors:update_size": "How far one step moves each tensor: one that stays at zero is not "
    "being trained.",
    "tensors:trace": "Which tensors hold the curvature, and so limit the learning rate.",
    "activations:mean": "A mean that drifts away from zero pushes units into their flat regions.",
    "activations:std": "It should be alike across layers, and neither fade nor grow with depth.",
    "activations:dead": "Units that are silent on the whole batch pass no gradient.",
    "activations:saturated": "Units in the flat tails of their activation pass little gradient.",
    "attention_logits": "It should level off: growth beyond about 1,000 comes before a divergence.",
    "layers:attention": "The largest logit of each layer: where one runs away, normalise its "
    "queries and keys.",
    "layers:gradient": "A row per layer: its colour should stay within a few orders of magnitude "
    "of the others.",
    "layers:weight": "Rows should change slowly: one that keeps growing is running away, and one "
    "that never changes is not learning.",
    "examples:scores": "Wrong labels stand apart at the left. Where the curve crosses the cut "
    "smoothly, those near it may merely be hard.",
    "events:timeline": "What happened around the training steps, with a lane for each kind.",
}

# The overlays of a comparison have a title, and no key.
_BY_TITLE = {
    "Alpha": _BY_NAME["alpha"],
    "Distance from start": "How far each run has travelled: one that goes flat has stopped.",
    "Update size": "How far one step moves the parameters of each run.",
    "Weight norm": "Weight decay pulls it down, and a high learning rate pushes it up.",
    "Learning rate": _BY_NAME["learning_rate"],
    "Gradient norm": _BY_NAME["grad_norm"],
    "Gradient elements": _BY_NAME["hist_1d"],
    "Norm test": _NOISE,
    "Inner product test": "The noise along the gradient: above 1, a step may not go downhill.",
    "Orthogonality test": "The noise across the gradient: above 1, its direction is mostly chance.",
    "Noise scale": _BY_NAME["noise_scale"],
    "Mean GSNR": _BY_NAME["mean_gsnr"],
    "CABS": _BY_NAME["cabs"],
    "Early stopping": _BY_NAME["early_stopping"],
    "Top eigenvalue": _BY_NAME["max_ev"],
    "Hessian trace": _BY_NAME["trace"],
    "TIC (diagonal)": _TIC,
    "TIC (trace)": _TIC,
    "Batch sharpness": _BY_NAME["batch_sharpness"],
    "Stability": _BY_NAME["stability"],
    "Mini-batch loss": "Lower and earlier is better; it says nothing on generalisation.",
    "Training loss": "Lower and earlier is better; it says nothing on generalisation.",
    "Training accuracy": "Higher and earlier is better; it says nothing on generalisation.",
    "Validation loss": "Choose between runs here: one that turns upwards has begun to overfit.",
    "Validation accuracy": "Choose between runs here, and mind the noise between evaluations.",
    "Final validation loss": _TUNING,
    "Final validation accuracy": _TUNING,
    "Test loss": "For reporting only: choosing a run by it spoils it as a test.",
    "Test accuracy": "For reporting only: choosing a run by it spoils it as a test.",
}
OWN = "A value of your own, as it was logged."


def name_of(instrument: Instrument) -> str:
    """What the page calls an instrument. The prefix keeps a user's keys apart from ours."""
    if isinstance(instrument, ActivationGauge):
        return f"activations:{instrument.statistic}"
    if isinstance(instrument, PerTensorGauge):
        return f"tensors:{instrument.keys[0]}"
    return getattr(instrument, "name", None) or f"gauge:{instrument.keys[0]}"


def caption_of(name: str) -> str:
    return _BY_NAME.get(re.sub(r"^gauge:(param_\d+_)?", "", name), OWN)


def caption_of_overlay(title: str) -> str:
    if re.match("(Weight|Gradient) norm of ", title):
        return "One of the layers in which the runs differ most."
    return _BY_TITLE.get(title, OWN)
