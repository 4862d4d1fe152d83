"""A drill's numbers are those of the script that it shows, whatever else the process does."""

import logging
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from cockpit.drills.actions import apply_fix, complete
from cockpit.drills.script import script
from cockpit.drills.set_up import ACTIVATIONS, build_model, make_loaders
from cockpit.drills.tasks import TASKS
from cockpit.drills.training import train, validate
from tests.drills.playing import FAULTS, IN_PLACE, NO_ZERO_GRAD, inspected


def recipe_of(task_id, seed=0, *fixes):
    recipe, _ = TASKS[task_id].broken(seed)
    for fix in fixes:
        recipe = apply_fix(recipe, complete(fix)).recipe
    return recipe


def run_script(recipe, prepare=lambda model: model):
    """Plain PyTorch, without Cockpit or the drills' trainer. Returns the validation losses."""
    names = {
        "nn": nn,
        "optim": torch.optim,
        "suppress": suppress,
        "StepLR": torch.optim.lr_scheduler.StepLR,
        "ACTIVATIONS": ACTIVATIONS,
        "make_loaders": lambda _: make_loaders(recipe),
        "build_model": lambda *shape: prepare(build_model(recipe, *shape)),
        "validate": lambda model, loader: validate(model, loader)[0],
    }
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
        torch.default_generator.manual_seed(recipe.seed)
        exec(script(recipe), names)
    return names["val_losses"]


@pytest.mark.sampled(3)
@pytest.mark.usefixtures("remembered_runs")
@pytest.mark.parametrize(
    ("task_id", "seed"), [*((task, 0) for task in FAULTS), *(("task_006", s) for s in (1, 2, 3))]
)
def test_the_script_gives_the_curve_bit_for_bit(task_id, seed):
    shown = inspected(task_id, seed)[1]["val_loss_history"]
    real = run_script(recipe_of(task_id, seed))
    assert shown == [loss if np.isfinite(loss) else None for loss in real]


def test_so_does_a_script_with_callbacks_and_another_optimizer():
    fixes = (
        {"action_type": "add_callback", "value": "early_stopping"},
        {"action_type": "add_callback", "value": "gradient_clipping"},
        {"action_type": "replace_optimizer", "value": "adamw"},
    )
    recipe = recipe_of("task_004", 0, *fixes)
    losses = train(recipe).validation_loss
    assert losses == run_script(recipe) and len(losses) < 20


@pytest.mark.usefixtures("remembered_runs")
def test_gradient_norms_and_overlap_against_brute_force():
    gradients = {}

    def record(name, gradient):
        gradients.setdefault(name, []).append(gradient.numpy().astype(np.float64).ravel())

    def prepare(model):
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                module.weight.register_hook(partial(record, name))
        return model

    run_script(recipe_of("task_003"), prepare)
    _, seen = inspected("task_003")
    means = {name: np.sqrt(np.square(rows).sum(1)).mean() for name, rows in gradients.items()}
    shown = {layer["layer_name"]: layer["mean_norm"] for layer in seen["gradient_stats"]}
    assert shown == pytest.approx(means, rel=1e-12)

    training, validation = (loader.inputs for loader in make_loaders(recipe_of("task_003")))
    shared = (validation[:, None] == training[None]).all(2).any(1).double().mean().item()
    assert seen["data_batch_stats"]["class_overlap_score"] == pytest.approx(shared)


@pytest.mark.slow
def test_runs_in_several_threads_equal_those_alone():
    recipes = [recipe_of("task_006", NO_ZERO_GRAD), recipe_of("task_005")]
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(train, recipes))
    assert [run.validation_loss for run in runs] == [run_script(r) for r in recipes]


def test_the_callers_state_neither_matters_nor_changes():
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
        return *generators, torch.get_default_dtype(), torch.get_num_threads(), warnings.filters[:]

    recipe = recipe_of("task_006", NO_ZERO_GRAD)
    expected, threads = run_script(recipe), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            before = state()
            assert train(recipe).validation_loss == expected
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


def test_cockpit_does_not_announce_the_answer(capfd, caplog, recwarn):
    caplog.set_level(logging.INFO)
    train(recipe_of("task_006", IN_PLACE))
    assert (*capfd.readouterr(), caplog.text, list(recwarn)) == ("", "", "", [])


def loads(statements):
    code = f"import sys; {statements}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return set(done.stdout.split())


def test_the_command_line_loads_neither_torch_nor_the_web_extra():
    assert not loads("import cockpit.cli") & {"torch", "fastapi", "uvicorn"}


@pytest.mark.slow
def test_the_class_needs_no_web_extra():
    modules = loads(
        "from cockpit.drills import *; list(play_baseline((d := Drill(), d.reset())[0]))"
    )
    assert not modules & {"fastapi", "starlette", "uvicorn", "websockets", "plotly"}
