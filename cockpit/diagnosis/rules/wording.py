"""The making of a built-in finding, with what to do about its fault. docs/faults.md says more."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from cockpit.diagnosis.finding import MEASURED_AT, Finding

_MOST_LISTED = 20

# `make api` copies these into docs/faults.md.
FIXES = {
    "non_finite": "Keep the operation inside its domain: add an epsilon, clamp, leave each row of "
    "a mask one entry, or use a fused form such as log_softmax.",
    "loss_spikes": "Look at the named examples and at what loads them, and fix or drop them. "
    "Gradient clipping limits the harm.",
    "lr_too_high": "Divide the learning rate by 10, and add a warm-up or gradient clipping.",
    "lr_too_low": "Raise the learning rate tenfold at a time until the loss falls, or take the "
    "one that preflight suggests.",
    "vanishing_gradients": "Use ReLU or GELU with Kaiming initialisation, and add normalisation "
    "layers or residual connections.",
    "dead_units": "Initialise the layer's bias at zero, or use LeakyReLU.",
    "saturated_units": "Use Xavier initialisation and zero biases, or normalise the layer's input.",
    "attention_growth": "Normalise the queries and keys of each head with LayerNorm or RMSNorm, "
    "or lower the learning rate.",
    "bad_init": "Draw the weights at random. One factor of two, or the last layer, may start at "
    "zero.",
    "overfitting": "Stop at the best step, add data or augmentation, or regularise with weight "
    "decay or dropout.",
    "data_leakage": "Remove duplicates, then split once, and only then oversample or augment.",
    "target_leakage": "Drop the feature, unless it is truly known at the time of prediction.",
    "eval_mode": "Call model.train() before training, and again after each evaluation. Where "
    "eval mode is meant, freeze that layer too.",
    "train_mode_in_eval": "Call model.eval() before evaluating, give F.dropout "
    "training=self.training, and fused attention a dropout_p of 0 unless self.training.",
    "zero_grad_missing": "Call optimizer.zero_grad() once after each optimizer.step().",
    "gradients_discarded": "Keep the order zero_grad(), backward(), step(). Under accumulation, "
    "clear only after the step.",
    "not_updating": "Call optimizer.step(), or scaler.step(optimizer), after the backward pass, "
    "with a learning rate above 0.",
    "not_in_optimizer": "Build the optimizer after the last change to the model, and keep layers "
    "in nn.ModuleList. Freeze on purpose with requires_grad_(False).",
    "detached_graph": "Remove the detach(), .data, no_grad() or detour through NumPy after that "
    "layer. Freeze on purpose with requires_grad_(False).",
    "inplace_modification": "Write x = x + y for x += y and set inplace=False, and finish the "
    "backward pass before the optimizer's step.",
    "scheduler_misconfigured": "Check whether the schedule counts epochs or steps, and call "
    "scheduler.step() as often. Save its state_dict() in checkpoints.",
    "double_softmax": "Remove the last softmax or sigmoid, and give the loss what it expects.",
    "loss_broadcast": "Give prediction and target one shape, as with output.squeeze(-1).",
    "input_scale": "Standardise the inputs, once, with the training set's mean and deviation.",
    "target_scale": "Standardise the targets, and scale the predictions back afterwards.",
    "unshuffled_data": "Shuffle the training set: DataLoader(..., shuffle=True).",
    "samples_mix": "Check batch_first, the dim of each softmax and mean, and any view or reshape "
    "that should be a permute.",
    "padding_leaks": "Pass the mask to every attention and pooling, pack sequences for a recurrent "
    "layer, and count positions from the first real token.",
    "future_leakage": "Give every attention a causal mask, also beside a padding mask, and pad "
    "convolutions on the left only.",
    "labels_misaligned": "Shift once. A model that takes labels=, as those of Transformers do, "
    "shifts them itself.",
    "labels_ignored": "Print a batch with its labels, and check their truncation and masking. "
    "Mask by position, with -100, and drop the examples that have no label left.",
    "labels_unrelated": "Shuffle, sort and filter inputs and labels with one index. Look at a few "
    "examples with their labels.",
    "padding_in_loss": "Set the labels of padding to -100, or pass ignore_index, or mask the loss.",
    "uneven_accumulation": "Sum the loss in each micro-batch, and divide by the count of the whole "
    "step.",
    "not_log_probabilities": "Use cross_entropy on the logits, or log_softmax over the classes.",
    "repeated_batches": "Divide the data among the workers and the ranks, and make the loader's "
    "iterator once for each epoch.",
    "evaluation_mismatch": "Share the preprocessing and the loss between training and evaluation.",
    "weights_overwritten": "Look for a load_state_dict, copy_ or initialisation inside the loop. "
    "After evaluating or saving an average, put the model's own weights back.",
    "gradient_altered": "Check what happens between backward() and step(), such as the bound of "
    "the clipping. With a GradScaler: unscale, clip, and step through the scaler.",
    "optimizer_reset": "Make the optimizer once, before the loop, and change its rate through "
    "param_groups. Save its state_dict() in checkpoints.",
    "optimizer_precision": "Keep the weights in float32 and compute under autocast, or raise eps "
    "to 1e-4 or more.",
    "clipping_misplaced": "Clip between backward() and optimizer.step().",
    "weights_collapse": "Lower the weight decay, or decouple it from the gradient as AdamW does.",
    "zero_gradient": "Check the polarity and the axes of the masks around that layer.",
    "constant_loss": "Compare the model with a frozen copy or a fixed target, not with itself.",
    "input_ignored": "Follow the input to the output: the position that is pooled, the masks, and "
    "any factor of zero.",
    "order_ignored": "Add a positional encoding that differs along the axis of time.",
    "hidden_overflow": "Compute that operation in float32, or use bfloat16.",
    "target_range": "Scale the targets into the output's range, or remove the last activation. "
    "For [0, 1], divide masks by 255, and map -1 to 0.",
    "detached_term": "Add the term itself, not its detach(), item() or a new tensor of its value, "
    "and compute it outside no_grad().",
    "frozen_head": "Call requires_grad_(True) on it after freezing the rest; with PEFT, list it in "
    "modules_to_save.",
    "updates_lost": "Keep the weights in float32, and compute in half precision under autocast.",
    "cannot_overfit": "Follow the shapes through the model to find a bottleneck, and check that "
    "the loss fits the last layer.",
    "no_better_than_baseline": "Read what each check saw, with `cockpit diagnose --verbose`, "
    "and let preflight try other rates and memorise one batch.",
    "device_mismatch": "Move each batch to the model's device, and keep the model's own tensors "
    "with register_buffer.",
    "replica_drift": "Call the DistributedDataParallel wrapper, not its .module, and let every "
    "rank clip and step alike.",
}


class Dated(NamedTuple):
    """Evidence, with the steps that it was taken from."""

    value: Any
    steps: Iterable[float]


def finding(
    code: str,
    severity: str,
    step: float,
    where: str | None,
    message: str,
    fix: str | None = None,
    /,
    **evidence: Any,
) -> Finding:
    """Evidence that is not known, as None or NaN, is left out. `fix` replaces the code's own."""
    dated = {name: item for name, item in evidence.items() if isinstance(item, Dated)}
    evidence |= {name: item.value for name, item in dated.items()}
    known = {
        name: value[:_MOST_LISTED] if isinstance(value, list) else value
        for name, value in evidence.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    plain = {name: float(v) if isinstance(v, float) else v for name, v in known.items()}
    dates: dict[str, Any] = {}
    for name, item in dated.items():
        steps = sorted(set(map(int, item.steps)))
        if name in known and steps not in ([], [int(step)]):
            dates[name] = steps[0] if len(steps) == 1 else [steps[0], steps[-1]]
    plain |= {MEASURED_AT: dates} if dates else {}
    return Finding(code, severity, int(step), where, message, plain, fix or FIXES[code])


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def layers_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(layer_of, parameters)))
