"""What went wrong outright."""

import math

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.rules.flow import experiments
from cockpit.diagnosis.rules.wording import finding
from cockpit.diagnosis.run import Run
from cockpit.text import listed

_ORIGINS = {
    "input": " The batch held NaN or Inf already, in {where}.",
    "target": " The targets held NaN or Inf already.",
    "parameter": " {where} was not finite already, so an earlier update broke it.",
    "forward": " Module {where} made it from finite input.",
    "backward": " {operation} in module {where} made it from a finite gradient.",
    "loss": " The model's output is finite, so it arises in the code of the loss.",
}


_CLEAN = "Drop or fill in the missing values, and look for a division by a deviation of zero."
_FIXES = {
    "input": _CLEAN,
    "target": _CLEAN,
    "parameter": "Look at the update before: the learning rate, the optimizer's epsilon and the "
    "dtype of the weights.",
}


def non_finite(run: Run) -> Finding | None:
    if math.isinf(run.first_nan):
        return None
    keys, records = ["mini_batch_loss", "grad_norm"], run.seen("non_finite")
    if not records:
        in_the_loss = not all(map(math.isfinite, run.all_losses.between(0, run.first_nan)))
        message = f"The {'loss' if in_the_loss else 'gradient'} is NaN or Inf."
        return finding("non_finite", "error", run.first_nan, None, message, keys=keys)
    record = records[0][1]
    kind, operation, file = record["kind"], record["operation"], record["file"]
    message = f"The {record['what']} is NaN or Inf."
    message += _ORIGINS.get(kind, "").format(where=record["where"], operation=operation)
    if kind == "loss" and operation:
        message += f" Look at {operation}."
    if kind == "forward" and type(record.get("function")) is str:
        message += f" Look at its {record['function']}."
    if file:
        message += f" The batch and the weights are in {file}, beside the log."
    evidence = {"origin": kind, "operation": operation, "file": file, "keys": keys}
    return finding(
        "non_finite", "error", run.first_nan, record["where"], message, _FIXES.get(kind), **evidence
    )


def hidden_overflow(run: Run) -> Finding | None:
    for step, seen in experiments(run, "overflow"):
        if seen["operation"] is not None:
            message = (
                f"A {seen['operation']} overflows float16 in the forward pass. What comes after it "
                "may turn the infinity into zeros, so that the loss stays finite and is wrong."
            )
            return finding("hidden_overflow", "warning", step, seen["where"], message)
    return None


def inplace_modification(run: Run) -> Finding | None:
    if not run.seen("inplace_error"):
        return None
    step, record = run.seen("inplace_error")[0]
    module, saver = record["module"], record["saved_by"]
    victim = (
        f"a tensor that {f'module {saver}' if saver else 'autograd'} keeps for the backward pass"
    )
    if module:
        message = f"The backward pass failed: module {module} changes in place {victim}."
    else:
        message = f"The backward pass failed: after the forward pass, something changed {victim}."
    evidence = {"changed_by": module, "saved_by": saver, "operation": record["operation"]}
    return finding("inplace_modification", "error", step, module or saver, message, **evidence)


def replica_drift(run: Run) -> Finding | None:
    for step, record in run.before_nan("replicas"):
        if drifted := {name: gap for name, gap in record["drifted"].items() if gap != 0}:
            worst = max(drifted, key=drifted.__getitem__)
            return finding(
                "replica_drift",
                "error",
                step,
                worst,
                f"The {record['world_size']} ranks hold different values of {listed(drifted)}, "
                f"up to {drifted[worst]:.3g} apart.",
                world_size=record["world_size"],
                largest_difference=drifted[worst],
                tensors=list(drifted),
            )
    return None
