from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image

pytest.importorskip("tensorboard")

from torch.utils.tensorboard import SummaryWriter

from cockpit.log import Log
from cockpit.sinks import Sinks, TensorBoardSink
from tests.sinks.readers import tensorboard, tensorboard_scalars
from tests.sinks.training import curve, train

pytestmark = pytest.mark.filterwarnings("error::cockpit.errors.CockpitWarning")


def plain(target=None, **options):
    return TensorBoardSink(target, panel=False, **options)


def test_scalars_histograms_texts_and_the_panel():
    log, state = train("tensorboard")
    assert state == train((), path=None)[1]
    events, scalars = tensorboard("run__tensorboard"), tensorboard_scalars("run__tensorboard")
    assert scalars["cockpit/alpha"] == pytest.approx(curve(log, "alpha"))
    assert scalars["cockpit.grad_norm/0.weight"][4] == pytest.approx(log.steps[4]["grad_norm"][0])
    histograms = events.Histograms("cockpit/gradient_elements")
    assert [entry.step for entry in histograms] == [0, 2, 4, 6]
    stored, logged = histograms[1].histogram_value, log.steps[2]
    # A bucket is named by its right edge.
    assert (stored.bucket_limit[1:], stored.bucket[1:]) == (logged["edges"][1:], logged["hist_1d"])
    assert stored.num == 8 * 44
    (text,) = events.Tensors("cockpit/events/text_summary")
    assert text.tensor_proto.string_val[0].startswith(b"    checkpoint")
    (panel,) = events.Images("cockpit/panel")
    with Image.open(BytesIO(panel.encoded_image_string)) as picture:
        assert panel.step == 8 and picture.width > 1000 and len(picture.getcolors(2**20)) > 100


def test_resuming_purges_what_it_voids():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    train(plain())
    log, _ = train(plain(), range(4, 6), resume=True)
    events = EventAccumulator("run__tensorboard").Reload().Tensors("cockpit/mini_batch_loss")
    found = [(event.step, event.tensor_proto.float_val[0]) for event in events]
    assert found == [(s, pytest.approx(v)) for s, v in curve(log, "mini_batch_loss").items()]
    assert [step for step, _ in found] == [0, 2, 4]


def test_a_new_run_moves_the_old_folder_aside():
    train(plain())
    train(plain(), range(3))
    assert list(tensorboard_scalars("run__tensorboard")["cockpit/norm_test"]) == [0, 2]
    assert list(tensorboard_scalars("run.old1__tensorboard")["cockpit/norm_test"]) == [0, 2, 4, 6]


def test_the_users_writer_stays_open():
    with SummaryWriter("mine") as writer:
        train(plain(writer, per_tensor=False), after_step=lambda s: writer.add_scalar("own", s, s))
        assert writer.file_writer is not None
        scalars = tensorboard_scalars("mine")
    assert len(scalars["own"]) == 8 and len(scalars["cockpit/grad_norm"]) == 4
    assert not any("weight" in tag for tag in scalars)


def test_a_folder_that_cannot_be_made():
    Path("taken").touch()
    with pytest.warns(UserWarning, match="TensorBoardSink failed"):
        log, _ = train(plain("taken/board"))
    assert len(log.steps) == 4


@pytest.mark.slow
def test_lightnings_logger_gets_histograms_too():
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    train(logger := loggers.TensorBoardLogger("lit"))
    assert len(tensorboard(logger.log_dir).Histograms("cockpit/gradient_elements")) == 4


def test_every_finding_of_a_step_stays_visible():
    sinks = Sinks(plain("board"))
    sinks.open(Log())
    for step, code in ((3, "first"), (3, "second"), (2, "late"), (4, "next")):
        sinks.write({"step": step, "finding": {"code": code, "severity": "error", "message": "m"}})
    sinks.close()
    shown = {}
    for entry in tensorboard("board").Tensors("cockpit/findings/text_summary"):
        # As its server does it: an entry replaces those from its step on.
        shown = {step: text for step, text in shown.items() if step < entry.step}
        shown[entry.step] = [
            line.strip() for line in entry.tensor_proto.string_val[0].decode().splitlines()
        ]
    assert shown == {
        3: ["error: first. m", "error: second. m", "step 2: error: late. m"],
        4: ["error: next. m"],
    }
