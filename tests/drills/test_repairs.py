"""`fix_code` takes what a person would type, and runs none of it."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cockpit.drills.actions import apply_fix
from cockpit.drills.recipe import HEALTHY_LOOP, Statement
from cockpit.drills.script import script
from cockpit.drills.tasks import TASKS
from tests.drills.playing import DETACHED, EVAL_MODE, IN_PLACE, NO_ZERO_GRAD, line_of


def fixed(bug, where, replacement):
    recipe, _ = TASKS["task_006"].broken(bug)
    line = where if isinstance(where, int) else line_of(script(recipe), where)
    action = {"action_type": "fix_code", "line": line, "replacement": replacement}
    return recipe, apply_fix(recipe, action)


@pytest.mark.parametrize(
    ("bug", "where", "replacement"),
    [
        (EVAL_MODE, "model.eval()", "model.train()"),
        (EVAL_MODE, "model.eval()", "\t model . train( True )  # was eval\r\n"),
        (EVAL_MODE, "model.eval()", "model = model.train(mode=True);"),
        (DETACHED, "detach", "            loss = criterion(output, batch_y)"),
        (DETACHED, "detach", "loss=criterion(\n  output,\n  batch_y,\n)"),
        (DETACHED, "detach", "loss = \\\n torch.nn.functional.cross_entropy(output, batch_y)"),
        (DETACHED, "detach", "loss = criterion(output, batch_y).requires_grad_()"),
        (IN_PLACE, "inplace", "nn.Dropout(dropout),"),
        (IN_PLACE, "inplace", "torch.nn.Dropout(p=dropout, inplace=False)"),
        (IN_PLACE, "inplace", "nn.Dropout(0.1, False),"),
        (NO_ZERO_GRAD, "output = ", "optimizer.zero_grad()\n            output = model(batch_x)"),
        (NO_ZERO_GRAD, "output = ", "model.zero_grad(set_to_none=True); output = model(batch_x)"),
        (
            NO_ZERO_GRAD,
            "output = ",
            "for p in model.parameters():\n    p.grad = None\noutput = model(batch_x)",
        ),
        (NO_ZERO_GRAD, "suppress", "with suppress(RuntimeError):\n    optimizer.zero_grad()"),
    ],
)
def test_spellings_of_a_repair(bug, where, replacement):
    recipe, fix = fixed(bug, where, replacement)
    assert fix.recipe == replace(recipe, loop=HEALTHY_LOOP, inplace_dropout=False) != recipe


def test_a_setting_can_be_edited_in_the_script():
    _, fix = fixed(DETACHED, "momentum = ", "momentum = 5e-1  # calmer")
    assert (fix.subject, fix.recipe.config.momentum) == ("momentum", 0.5)


@pytest.mark.parametrize(
    ("where", "replacement", "cause"),
    [
        ("detach", "loss = criterion(output, batch_y", "not valid Python"),
        ("detach", "loss = criterion(batch_y, output)", "not among the statements"),
        ("detach", "# loss = criterion(output, batch_y)", "the loop needs"),
        ("detach", "-" * 1900 + "1", "nested too deeply|not valid"),
        ("detach", "(" * 1000, "not valid Python"),
        ("detach", "loss\0 = '\ud800'", "not valid Python"),
        ("detach", "f\"{'\x01'}\"", "not among the statements"),
        ("optimizer.step", "optimizer.step()\n" * 50, "more than 24 lines"),
        ("optimizer.step", "for epoch in range(epochs):", "the loop needs"),
        ("model.train", Statement.STOP_EARLY.value, "needs a validation loss"),
        ("hidden_dim = ", "hidden_dim = 1000000000", "from 4 to 256"),
        ("hidden_dim = ", "hidden_dim = 2 ** 5", "and a constant"),
        ("nn.Dropout", "nn.Dropout(1.5),", "from 0 to 0.9"),
        ("criterion = ", "criterion = nn.MSELoss()", "can be edited"),
    ],
)
def test_other_code_leaves_the_script_as_it_was(where, replacement, cause):
    recipe, fix = fixed(DETACHED, where, replacement)
    assert (fix.recipe, fix.subject) == (recipe, None)
    assert any(part in fix.message for part in cause.split("|"))


def test_code_is_never_run(tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    forms = (touch, f"learning_rate = {touch}", f"nn.Dropout({touch}),", f"model.train({touch})")
    lines = len(script(TASKS["task_006"].broken(EVAL_MODE)[0]).splitlines())
    for line in range(1, lines + 1):
        assert [fixed(EVAL_MODE, line, form)[1].subject for form in forms] == [None] * 4
    assert not list(tmp_path.iterdir())


PIECES = st.sampled_from([*(statement.value for statement in Statement), "pass", "", "(", ")"])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), st.lists(PIECES | st.text(max_size=8), max_size=4))
def test_any_edit_leaves_a_script_that_compiles(line, pieces):
    _, fix = fixed(DETACHED, line, "\n".join(pieces))
    assert compile(script(fix.recipe), "script", "exec")
