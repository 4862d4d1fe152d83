"""`cockpit watch SCRIPT` is the script, to whoever started it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from cockpit import read_log
from cockpit.cli import main

ROOT = Path(__file__).parents[2]
TRAINING = """
import torch
from torch import nn

def train(wrap=lambda model: model, steps=12):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    optimizer, wrapped = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
    for _ in range(steps):
        x = torch.randn(8, 4)
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
    return model
"""


@pytest.fixture
def start(tmp_path):
    """Writes `train.py`, and starts Python with these arguments."""
    (tmp_path / "site").mkdir()
    paths = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}

    def start(source, *arguments):
        (tmp_path / "train.py").write_text(source)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | loopback | {"PYTHONPATH": paths}
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return start


def finished(process, given=""):
    out, error = process.communicate(given, timeout=600)
    return process.returncode, out, error


WATCH = "-m", "cockpit", "watch"
INTROSPECTION = """
import sys, sitecustomize
print(sys.argv, sys.path, __name__, __file__, input(), sitecustomize.MINE)
print([name for name in ("torch", "numpy") if name in sys.modules])
print("mine", file=sys.stderr)
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "1 / 0"])
@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_the_script_sees_and_leaves_what_it_would_without(start, tmp_path, program, ending):
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'chained'")
    arguments = *program, "-o", "x y", "--serve", "--", "-h"
    status, out, error = finished(start(INTROSPECTION + ending, *arguments), "typed\n")
    assert "typed chained\n[]" in out
    watched = finished(start(INTROSPECTION + ending, *WATCH, *arguments), "typed\n")
    *own, last = watched[2].splitlines(keepends=True)
    assert (*watched[:2], "".join(own)) == (status, out, error)
    assert last.startswith("cockpit: nothing was trained")
    assert not (tmp_path / "cockpit-runs").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(7)"])
def test_a_signal_reaches_the_script(start, handler):
    source = (
        f"import signal, sys\nsignal.signal(signal.SIGTERM, {handler})\nprint(flush=True)\ninput()"
    )
    process = start(source, *WATCH, "train.py")
    process.stdout.readline()
    process.terminate()
    assert process.wait(60) == (-signal.SIGTERM if "DFL" in handler else 7)
    finished(process)


@pytest.mark.slow
def test_a_script_that_moves_logs_everything_and_crashes_keeps_its_output_and_gets_its_log(
    start, tmp_path
):
    source = (
        "import logging, os, sys, warnings\nos.environ['OMP_NUM_THREADS'] = '2'\nos.chdir('site')\n"
        f"logging.basicConfig(stream=sys.stdout, level=logging.INFO)\n{TRAINING}\n"
        "warnings.simplefilter('error', UserWarning)\nmodel = train()\n"
        "print(torch.get_num_threads(), torch.jit.script(model)(torch.ones(4)).tolist())\n"
        "train(lambda model: lambda x: model(x.log()))\n1 / 0"
    )
    watched = start(source, *WATCH, "--track-interval", "4", "train.py")
    (status, out, error), plain = finished(watched), finished(start(source, "train.py"))
    assert (status, out) == plain[:2] and "ZeroDivisionError" in error and "non_finite" in error
    assert error.splitlines()[-1].startswith("cockpit: the logs are in cockpit-runs/train (")
    log = read_log(tmp_path / "cockpit-runs" / "train" / "Sequential")
    assert log.vitals["loss"].steps == list(range(12))
    assert log.series("norm_test").steps == [0, 4, 8]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the script"),
        (["missing.py"], "missing.py: no such script"),
        (["book.ipynb"], "cockpit.watch()"),
        (["-o", __file__, __file__], "is a file"),
        (["--budget", "5", __file__], "up to 1"),
        (["--track-interval", "0", __file__], "1 or more"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause, capsys):
    assert main(["watch", *arguments])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_dashboard_shows_the_run_and_ends_with_the_script(start):
    client = pytest.importorskip("websockets.sync.client")
    process = start(
        f"{TRAINING}\ntrain()\nprint(flush=True)\ninput()", *WATCH, "--serve", "train.py"
    )
    url = re.search(r"http\S+", process.stderr.readline())[0]
    process.stdout.readline()
    with client.connect(url.replace("http", "ws").replace("/?", "/ws?"), proxy=None) as socket:
        socket.send(json.dumps({"type": "watch"}))
        assert any("Sequential" in socket.recv(60) for _ in range(5))
    assert finished(process, "\n")[0] == 0
    with pytest.raises(OSError):
        for _ in range(600):
            urllib.request.urlopen(url).close()
            time.sleep(0.1)


DDP = f"""{TRAINING}
import time
import torch.distributed as dist

def wrap(model):
    torch.manual_seed(dist.get_rank())
    return nn.parallel.DistributedDataParallel(model)

dist.init_process_group("gloo")
model = train(wrap)
if not dist.get_rank():
    print(model[0].weight.tolist())
time.sleep(0.5)  # PyTorch aborts if gloo still wants the GIL for DDP's last sum as Python ends.
dist.destroy_process_group()
"""
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


@pytest.mark.slow
def test_the_ranks_of_torchrun_share_a_log_whichever_command_comes_first(start, tmp_path):
    plain = finished(start(DDP, *TORCHRUN, "train.py"))
    assert not plain[0], plain[2]
    options = "-o", "logs", "--track-interval", "2", "--quantities", "economy"
    for arguments in ([*WATCH, *options, *TORCHRUN], [*TORCHRUN, *WATCH, *options]):
        status, out, error = finished(start(DDP, *arguments, "train.py"))
        assert (status, out) == plain[:2], error
        (line,) = [line for line in error.splitlines() if "cockpit" in line.lower()]
        log = read_log(tmp_path / re.search(r"the log is (\S+);", line)[1])
        assert log.vitals["loss"].steps == list(range(12))
        assert sum(log.steps[2]["hist_1d"]) == 2 * 8 * 51


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_training_in_a_child_process_is_found(start, tmp_path, method):
    source = (
        f"{TRAINING}\nimport multiprocessing\nif __name__ == '__main__':\n"
        f"    child = multiprocessing.get_context({method!r}).Process(target=train)\n"
        "    child.start()\n    child.join()"
    )
    status, _, error = finished(start(source, *WATCH, "-o", "logs", "train.py"))
    assert not status and error.startswith("cockpit: the log is logs/Sequential.json")
    assert len(read_log(tmp_path / "logs" / "Sequential").vitals["loss"].steps) == 12


# In one write, since two ranks may share the stream.
WEIGHTS = "print(f'weights {[p.sum().item() for p in model.parameters()]}')"
FRAMEWORKS = {
    "accelerate": """
from accelerate import Accelerator
from tests.integrations.lit import Classifier, loader
accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Classifier()
model, optimizer, batches = accelerator.prepare(model, model.configure_optimizers(), loader())
for _ in range(3):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model.loss(batch))
            optimizer.step()
            optimizer.zero_grad()
""",
    "lightning": """
from tests.integrations.lit import Classifier, loader, trainer
model = Classifier()
trainer(".", max_epochs=3, accumulate_grad_batches=2).fit(model, loader(), loader(20, 1))
""",
    "lightning on two ranks": """
from tests.integrations.lit import Classifier, loader, trainer
model, options = Classifier(), {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
trainer(".", max_epochs=3, **options).fit(model, loader(76), loader(20, 1))
""",
    "transformers": """
import torch, transformers as t
t.set_seed(0)
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (72, 8))]
options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 9}
arguments = t.TrainingArguments("out", use_cpu=True, report_to=[], **options)
t.Trainer(model, arguments, train_dataset=rows).train()
""",
    "a compiled step": f"""{TRAINING}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
optimizer, fast = torch.optim.Adam(model.parameters()), torch.compile(model, backend="aot_eager")
update = torch.compile(optimizer.step, backend="aot_eager")

@torch.compile(backend="aot_eager")
def backward(loss):
    loss.backward()

for x in torch.randn(9, 8, 4):
    optimizer.zero_grad()
    backward(nn.functional.cross_entropy(fast(x), x[:, :3].argmax(1)))
    update()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_steps_inside_a_framework_are_found(start, tmp_path, name):
    for package in {"accelerate", "lightning", "transformers"}.intersection(name.split()):
        pytest.importorskip(package)
    source = FRAMEWORKS[name] + WEIGHTS
    options = "-o", "logs", "--track-interval", "2", "--quantities", "economy"
    status, out, error = finished(start(source, *WATCH, *options, "train.py"))
    assert not status and "Cockpit" not in error, error
    plain = finished(start(source, "train.py"))[1]
    assert re.findall("weights .*?]", out) == re.findall("weights .*?]", plain) != []
    log = read_log(tmp_path / "logs" / "model")
    assert log.vitals["loss"].steps == list(range(9))
    assert log.series("norm_test").steps == [int("compiled" in name), 2, 4, 6, 8]
    assert log.series("alpha").steps[-3:] == [2, 4, 6]


@pytest.mark.slow
def test_the_log_has_the_settings_and_not_the_scripts_arguments(start, tmp_path):
    own = "--setting", "dropout=0.1", "--setting", "data=a=b"
    options = "-o", "out", "--no-diagnosis", "--quantities", "economy", *own
    script = "train.py", "--key=SECRET"
    assert finished(start(TRAINING + "train()", *WATCH, *options, *script))[0] == 0
    (file,) = (tmp_path / "out").glob("*.json")
    settings = read_log(file).settings
    assert (settings["own"], settings["batch_size"]) == ({"dropout": 0.1, "data": "a=b"}, 8)
    assert settings["optimizers"][0]["groups"][0]["lr"] == 0.1
    assert "SECRET" not in file.read_text()
