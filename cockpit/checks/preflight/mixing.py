"""In eval mode, one sample's output must not depend on the others in its batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cockpit.capture.trees import tensors_in
from cockpit.capture.wrappers import module_names
from cockpit.checks.experiments import Edit, Experiments, Predict, edited, main_tensor
from cockpit.checks.mixing import mixing, require_own_statistics
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.subject import Subject
from cockpit.checks.rerun import ModuleListener, listening
from cockpit.diagnosis.rules.flow import neighbours_finding
from cockpit.errors import Skip


def check_sample_mixing(
    model: nn.Module, lossfunc: Callable[..., Any] | None, train_loader: Iterable[Any]
) -> Result:
    """Change every other sample of a batch, and see whether the outputs of the rest move.

    That exposes a wrong `batch_first`, `view` in place of `permute`, or a softmax over the batch.
    The arguments are those of `preflight`.
    """
    return Subject(model, lossfunc, train_loader).run(Result("sample_mixing"), sample_mixing)


def sample_mixing(subject: Subject, result: Result) -> None:
    if subject.failure:
        raise Skip(subject.failure)
    require_own_statistics(subject.model)
    batch, layout = subject.train.first, subject.layout
    inputs = [tensor for tensor in layout.input_tensors(batch).values() if tensor.ndim]
    if not inputs:
        raise Skip("the inputs share no batch axis")
    main, tensors = max(inputs, key=lambda tensor: tensor.ndim > 1), tensors_in(batch)

    @contextmanager
    def opened() -> Iterator[Predict]:
        with subject.trial() as trial, torch.no_grad():
            # A last layer that starts at zero would hide everything before it.
            for weight in trial.model.eval().parameters():
                if weight.requires_grad and not (nn.parameter.is_lazy(weight) or weight.any()):
                    weight.normal_(std=0.02)

            def predict(edit: Edit, listener: ModuleListener) -> Any:
                prepared = trial.prepared(edited(batch, edit))
                with listening(listener, module_names(trial.model)):
                    output = trial.predict(prepared)
                    # Given the targets, a model may return only the positions that it scored.
                    if layout.tells and len(main) not in main_tensor(output).shape[:2]:
                        with suppress(Exception):
                            return replace(layout, tells=False).predict(trial.model, prepared)
                return output

            yield predict

    experiments = Experiments(opened, tensors, [t is main for t in tensors].index(True))
    state = subject.tensors if len(subject.train.batches) == 1 else ()
    found = mixing(experiments, subject.train.batch_axis(layout), state)
    result.values = {"rows": found["rows"], "moved": found["moved"]}
    result.summary = (
        f"changing the other samples moves {found['moved'] or 'none'} of {found['kept']}"
    )
    if found["moved"]:
        result.findings.append(replace(neighbours_finding(0, found), step=None))
