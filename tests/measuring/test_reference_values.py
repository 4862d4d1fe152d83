"""The values that cockpit-for-pytorch 1.0.2 logged for a small CNN."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cockpit import Cockpit
from cockpit import quantities as q

FILE = Path(__file__).parents[3] / "shared" / "reference" / "small_cnn.json"


@pytest.mark.skipif(not FILE.exists(), reason="../shared is absent")
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("engine", ["auto", "backpack", "autograd"])
def test_the_long_form_reproduces_them(engine):
    given = json.loads(FILE.read_text())
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(50, 6), nn.ReLU(), nn.Linear(6, 10)
    )
    model.load_state_dict({key: torch.tensor(value) for key, value in given["state_dict"].items()})
    lossfunc, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.3)
    quantities = [
        *(q.Loss, q.GradNorm, q.Distance, q.UpdateSize, q.Alpha, q.CABS),
        *(q.NormTest, q.InnerTest, q.OrthoTest, q.HessTrace, q.HessMaxEV, q.TICDiag, q.TICTrace),
        *(q.MeanGSNR(epsilon=1e-5), q.EarlyStopping(epsilon=1e-5)),
        q.GradHist1d(**given["hist_1d"]),
    ]
    options = {"quantities": quantities, "optimizer": optimizer, "engine": engine, "strict": True}
    cockpit = Cockpit([model, lossfunc], None, track_interval=1, **options)
    inputs, labels = torch.tensor(given["inputs"]), torch.tensor(given["labels"])
    for step, (x, y) in enumerate(zip(inputs.split(16), labels.split(16), strict=True)):
        optimizer.zero_grad()
        outputs = model(x)
        loss = lossfunc(outputs, y)
        losses = nn.CrossEntropyLoss(reduction="none")(outputs, y).detach()
        with cockpit(step, info={"batch_size": len(x), "individual_losses": losses}):
            loss.backward(create_graph=cockpit.create_graph)
        cockpit.track(step, loss)
        optimizer.step()

    for step, expected in given["expected"].items():
        for key, value in expected.items():
            tolerance = 0.01 if key == "max_ev" else 1e-4
            logged = cockpit.output[int(step)][key]
            np.testing.assert_allclose(logged, value, tolerance, err_msg=f"{key} at step {step}")
