"""The facade: wrap the backward pass in `with cockpit(step):`."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch import Tensor, nn

from cockpit.arguments import whole_number
from cockpit.capture.micro_batch import Info
from cockpit.capture.parameters import Selector, TrackedParameters
from cockpit.capture.recorder import Recorder
from cockpit.capture.wrappers import Modules, optimizers_in, unwrap
from cockpit.checks.batches import Batches
from cockpit.checks.monitor import Monitor, check_options
from cockpit.diagnosis import Finding, FindingError, diagnose
from cockpit.engines.answers import Engines
from cockpit.log import Log, log_path, plain
from cockpit.quantities.basic import Loss
from cockpit.quantities.configurations import Choice, resolve
from cockpit.ranks import join_job, without_ddp
from cockpit.sinks import Sinks
from cockpit.threads import replaced
from cockpit.tracking.events import Events, Loader, detail_wanted
from cockpit.tracking.explanation import explain
from cockpit.tracking.footprint import weight_bytes
from cockpit.tracking.log_sink import LogSink
from cockpit.tracking.measurement import TRAINING_ENDED, Measurement
from cockpit.tracking.rank_agreement import RankAgreement
from cockpit.tracking.scheduler import Scheduler
from cockpit.tracking.setting_values import own_settings
from cockpit.tracking.settings import Settings
from cockpit.tracking.tracker import Tracker
from cockpit.tracking.updates import SavedUpdate
from cockpit.tracking.vitals import Backlog, Vitals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cockpit.checks.monitor import NanCase
    from cockpit.instruments import Instrument
    from cockpit.plotter import CockpitPlotter

_STATE_VERSION = 1
# By process, thread and file. No thread closes what another may be training with.
_AT_A_PATH: "weakref.WeakValueDictionary[Any, Cockpit]" = weakref.WeakValueDictionary()


class Cockpit:
    """Measures a training loop without changing it.

    Example:
        cockpit = Cockpit([model, lossfunc], "runs/a", optimizer=optimizer)
        for step, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            loss = lossfunc(model(x), y)
            with cockpit(step):
                loss.backward()
            optimizer.step()
        cockpit.close()

    Args:
        target: The model, or `[model, lossfunc]`. The list may hold further modules that train
            on the same loss, such as `[encoder, decoder, lossfunc]`.
        logpath: Where the log goes, with or without `.json`. None keeps it in memory.
        track_interval: Steps between measurements, for quantities without a schedule of their own.
            Without it, the budget spaces them.
        quantities: "economy", "business", "full", or a list of quantity classes and instances.
        optimizer: One, or a list of those that train the model together. It adds the learning rate
            to the log, and to the quantities that need it.
        scaler: Only for a loss scaler that is no `GradScaler`, or overrides its `scale`.
        parameters: Track a part of the model: name patterns such as "encoder.*", or submodules.
        engine: The source of per-sample gradients: "auto", "layers", "backpack" or "autograd".
        curvature: The source of the Hessian's diagonal and trace: "auto", "diag_h",
            "diag_ggn_exact", "diag_ggn_mc" or "hutchinson".
        budget: The share of the training time that Cockpit may take, beside what `track_interval`
            or a schedule asks for. By default a tenth, and up to 10 s more.
        resume: Continue the log at `logpath` instead of moving it aside.
        strict: Raise where a quantity would be skipped with a warning.
        secondary_screen: Whether `plot` also draws the secondary screen.
        instruments: The user's own, for that screen.
        diagnosis: Whether to observe the steps, their spikes and examples, and announce findings.
        rules: The user's own rules of diagnosis, beside the built-in ones.
        on_finding: What a new finding triggers: a function of it, "raise" or "breakpoint".
        detail: Record single batches in the history. By default, only if COCKPIT_DEBUG=1.
        sinks: Where values go as well, such as "tensorboard", "wandb", "mlflow" or a logger.
        distributed: By default, the ranks of a running torch.distributed job share one batch and
            one log. False measures this process alone; a process group names the ranks.
        settings: What else tells this run from others, such as `{"dropout": 0.1}`, for the log.

    Attributes:
        events: Typed helpers that record the run's history.
    """

    def __init__(
        self,
        target: nn.Module | Sequence[Any],
        logpath: str | os.PathLike[str] | None = None,
        track_interval: int | None = None,
        *,
        quantities: Choice = "full",
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        parameters: Selector | Iterable[Selector] | None = None,
        engine: str = "auto",
        curvature: str = "auto",
        budget: float | None = None,
        resume: bool = False,
        strict: bool = False,
        secondary_screen: bool = False,
        instruments: "Iterable[Instrument | type[Instrument] | str]" = (),
        diagnosis: bool = True,
        rules: Iterable[Callable[..., Any]] = (),
        on_finding: Callable[[Finding], Any] | str | None = None,
        detail: bool | None = None,
        sinks: Any = (),
        distributed: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        wrapped, lossfunc = _split_target(target)
        model = without_ddp(wrapped)
        optimizers = optimizers_in(optimizer)
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler= must be a GradScaler, got {scaler!r}")
        if resume and logpath is None:
            raise ValueError("resume=True needs the logpath of the log to continue")
        self.quantities = resolve(quantities)
        self._engines = Engines(engine, curvature)
        keep_initial = any(quantity.wants.initial_weights for quantity in self.quantities)
        self._parameters = TrackedParameters(model, parameters, keep_initial)
        weights, meter = weight_bytes(self._parameters.by_name.values()), self._engines.meter
        self._scheduler = Scheduler(self.quantities, track_interval, budget, meter, weights)
        self._screens = {"secondary_screen": secondary_screen, "instruments": list(instruments)}
        self._rules = check_options(rules, on_finding)
        if on_finding is not None and not diagnosis:
            raise ValueError("on_finding= needs diagnosis=True")
        own = own_settings(settings)
        detailed, outlets = detail_wanted(detail), Sinks(sinks)
        self._ranks = ranks = join_job(wrapped, distributed)

        # Only now, with every argument checked, are the log and the model touched.
        place = logpath and (os.getpid(), threading.get_ident(), log_path(logpath).resolve())
        if (earlier := _AT_A_PATH.get(place)) is not None:
            earlier._give_way()
        if ranks.rank:
            logpath, outlets = None, Sinks()
        self._sink = sink = LogSink(
            logpath, self._parameters.describe(), resume, strict, outlets, quiet=ranks.rank > 0
        )
        self._parameters.from_the_start = not sink.log.steps
        recorder = Recorder(model, lossfunc, meter)
        self._tracker = tracker = Tracker(recorder, self._parameters, sink)
        tracker.optimizers, tracker.scaler = optimizers, scaler
        self._agreement = RankAgreement(ranks, wrapped, self._parameters, sink)
        self._vitals = Vitals(tracker, ranks)
        self._agreement.live.gradient_squares = partial(getattr, self._vitals, "squares")
        self._measurement = Measurement(tracker, self._scheduler, self._engines, self._agreement)
        counted = weakref.proxy(recorder)  # The events outlive the model, as the backlog does.
        self.events = Events(sink.add, lambda: counted.calls, ranks.rank, detailed)
        self._monitor: Monitor | None = None
        self._batches: Batches | None = None
        if diagnosis:
            options = {"strict": strict, "announce": ranks.rank == 0}
            self._monitor = Monitor(tracker, self._vitals, self._rules, on_finding, **options)
            self._monitor.join(self._agreement)
            mail = self._agreement.mail
            self._batches = Batches(tracker, self._vitals, self._monitor, self.events, mail)
        for listener in filter(
            None, (self._vitals, self._batches, self._monitor, self._measurement)
        ):
            tracker.listen(listener)
        self._settings = Settings(tracker, self._engines, ranks.size, own)
        tracker.listen(self._settings)
        # A run that is never closed, or ends in an exception, keeps its last steps.
        self._last_flush = weakref.finalize(
            self, _flush_for_good, self.events, self._vitals.backlog
        )
        atexit.register(self._last_flush)  # ahead of the sinks' own handlers
        self._closed, self._gave_way = False, False
        if place:
            _AT_A_PATH[place] = self

    @property
    def create_graph(self) -> bool:
        """Always False: Cockpit needs no graph of the user's gradient, and one changes its bits."""
        return cast(bool, _NoGraph())

    @property
    def output(self) -> dict[int, dict[str, Any]]:
        """`{step: {key: value}}`. Alpha and the update sizes of step s arrive during step s+1."""
        return self._sink.log.steps

    @property
    def notes(self) -> dict[int, dict[str, Any]]:
        """`{step: {key: note}}`: how a value is not exact, or why it is absent."""
        return self._sink.log.notes

    @property
    def metrics(self) -> dict[int, dict[str, Any]]:
        """`{step: {name: value}}`, from `log` and the optimizer."""
        return self._sink.log.metrics

    @property
    def history(self) -> Log:
        """The run so far, as `read_log` would return it. Its `path` is the log's file."""
        self._flush()
        return self._sink.log

    @property
    def first_nan(self) -> "NanCase | None":
        """The batch and weights of the first NaN or Inf, to replay it. None if there was none."""
        return None if self._monitor is None else self._monitor.incidents.first_nan

    @property
    def worst_spike(self) -> "NanCase | None":
        """The batch and weights of the spike with the highest rise, to replay it, or None."""
        return None if self._batches is None else self._batches.worst_spike

    def __call__(
        self, step: int, info: Mapping[str, Any] | None = None, last: bool = True
    ) -> AbstractContextManager[None]:
        """The context for one backward pass.

        Args:
            step: The number of optimizer steps taken so far.
            info: Optional. `batch_size`, `individual_losses`, `loss`, `sample_ids`, and `closure`,
                a function that reruns the forward pass and returns the loss.
            last: Under gradient accumulation, False for every micro-batch but the step's last.
        """
        self._require_open()
        number, given = whole_number(step, "step", 0), Info.parse(info)
        if not self._tracker.optimizers and given.optimizer is not None:
            self._tracker.optimizers = optimizers_in(given.optimizer)
        self.events.end_evaluation()
        block = self._tracker.block(number, given, bool(last))
        return block if given.loss is None else self._then_track(block, number, given.loss)

    @contextmanager
    def _then_track(self, block: Any, step: int, loss: Tensor | float) -> Iterator[None]:
        with block:
            yield
        self.track(step, loss)

    def track(self, step: int, loss: Tensor | float | None = None) -> None:
        """Optional: the block has measured the step. This supplies the loss if that saw none."""
        note = self.notes.get(whole_number(step, "step", 0), {}).get(Loss.key, {})
        if loss is not None:
            self._vitals.supply_loss(step, loss)
        if loss is not None and "skipped" in note:
            self._sink.add({"step": step, "values": {Loss.key: float(plain(loss))}})

    def log(self, step: int, **metrics: Any) -> None:
        """Record anything else, such as `valid_loss`, `test_accuracy` or `epoch_count`."""
        self._require_open()
        step, metrics = whole_number(step, "step", 0), plain(metrics)
        if isinstance(metrics.get("epoch_count"), (int, float)):
            self.events.epoch = metrics["epoch_count"]
        if metrics:
            self._sink.add({"step": step, "metrics": metrics})
            if self._monitor is not None:
                self._monitor.logged(step)

    def event(self, step: int, kind: str, /, **data: Any) -> None:
        """Record that something happened. `events` has helpers for the usual kinds."""
        self.events.record(step, kind, **data)

    @contextmanager
    def evaluating(
        self, step: int, phase: str = "validation", loader: Loader = 0
    ) -> Iterator[None]:
        """Name the forward passes inside, for the history and the checks of leaks and modes.

        Args:
            step: The number of optimizer steps taken so far.
            phase: "train", "validation", "test" or "sanity".
            loader: A number or name, where a phase has several loaders.
        """
        self._require_open()
        with (
            self.events.counting(step, phase, loader),
            replaced(self._tracker.recorder, "evaluating", True),
        ):
            monitor, step = self._monitor, whole_number(step, "step", 0)
            with monitor.evaluating(step, phase) if monitor else nullcontext():
                yield

    def diagnose(self) -> list[Finding]:
        """What is wrong with the run so far, cause first."""
        if self._monitor is None:
            return diagnose(self.history, self._rules)
        return self._monitor.diagnose()

    def explain(self) -> str:
        """Print, and return, which engines serve the quantities, and where time and memory went."""
        text = explain(self._scheduler, self._engines, self._tracker.footprint, self._sink.log)
        print(text)
        return text

    def write(self) -> None:
        """Make sure that the log is on the disk now, not within the next seconds."""
        self._flush()
        self._sink.flush()

    def plot(
        self, show_plot: bool = True, save_plot: bool = False, *args: Any, **options: Any
    ) -> "Figure | None":
        """Draw the instrument panel, on rank 0. It takes the options of `CockpitPlotter.plot`."""
        if self._ranks.rank:
            return None
        self._vitals.backlog.flush()
        self._measurement.note_postponed()
        return self._plotter.plot(show_plot, save_plot, *args, **options)

    def build_animation(self, *args: Any, **options: Any) -> Path | None:
        """Save a GIF, on rank 0. It takes the options of `CockpitPlotter.build_animation`."""
        self._vitals.backlog.flush()
        return None if self._ranks.rank else self._plotter.build_animation(*args, **options)

    def close(self) -> None:
        """Finish the last step, write the log, and remove every hook. Plotting still works."""
        if not self._closed:
            self._closed = True
            # In reverse order, and each whatever the one before has raised.
            with ExitStack() as closing:
                closing.callback(self._sink.close)
                closing.callback(self._ranks.close)
                closing.callback(atexit.unregister, self._last_flush)
                if self._monitor is not None:
                    closing.callback(self._monitor.close)
                closing.callback(self.events.close)
                if self._batches is not None:
                    closing.callback(self._batches.close)
                closing.callback(self._last_flush)
                closing.callback(self._tracker.close)
                closing.callback(self._finish_training)

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, taken after `optimizer.step()`. It holds tensors and plain data."""
        awaited = self._measurement.awaited
        self.write()
        return {
            "version": _STATE_VERSION,
            "initial_parameters": self._parameters.state_dict(),
            "from_the_start": self._parameters.from_the_start,
            "quantities": {quantity.key: quantity.state_dict() for quantity in self.quantities},
            "update": None if awaited is None else awaited.state_dict(),
            "monitor": None if self._monitor is None else self._monitor.state_dict(),
            "examples": None if self._batches is None else self._batches.state_dict(),
            "shard": self._shard,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint. The next step discards what the log holds from there on."""
        if not isinstance(state, Mapping) or "initial_parameters" not in state:
            raise ValueError("this is not what Cockpit.state_dict() returns")
        if state["version"] > _STATE_VERSION:
            raise ValueError(
                f"this state has version {state['version']}; upgrade Cockpit to load it"
            )
        # Another rank's shards say nothing of where this rank's started.
        fits = state.get("shard") == self._shard
        self._parameters.load_state_dict(state["initial_parameters"] if fits else {})
        self._parameters.from_the_start = state["from_the_start"] and fits
        if self._monitor is not None and state.get("monitor") is not None:
            self._monitor.load_state_dict(state["monitor"])
        if self._batches is not None:
            self._batches.load_state_dict(state.get("examples"))
        for quantity in self.quantities:
            if quantity.key in state["quantities"]:
                quantity.load_state_dict(state["quantities"][quantity.key])
        _flush_for_good(self.events, self._vitals.backlog)
        self._tracker.step = None
        self._measurement.rewind(state["update"] and SavedUpdate(state["update"]))
        self._sink.rewind()

    def _flush(self) -> None:
        if self._batches is not None and not self._closed:
            self._batches.flush()
        self.events.flush()
        self._vitals.backlog.flush()

    def _finish_training(self) -> None:
        step, backlog = self._tracker.step, self._vitals.backlog
        is_open = bool(step and step.blocks and not (step.has_ended or self._tracker.in_block))
        on_shards = self._parameters.sharded and self._measurement.awaited is not None
        needs_ranks = is_open or on_shards or bool(backlog.own) or self._batches is not None
        with self._agreement.closing(needs_ranks, TRAINING_ENDED):
            if is_open:
                self._tracker.end_step()
            self._settings.finish()
            self._measurement.finish()
            backlog.merge()
            if self._batches is not None:
                self._batches.post_the_rest()
            self._agreement.with_the_mail("closing", None)

    @property
    def _shard(self) -> list[int] | None:
        return [self._ranks.rank, self._ranks.size] if self._parameters.sharded else None

    @cached_property
    def _plotter(self) -> "CockpitPlotter":
        from cockpit.plotter import CockpitPlotter

        return CockpitPlotter(self._sink.log, **self._screens)  # type: ignore[arg-type]

    def _give_way(self) -> None:
        """To another on the same path, as when a notebook's cell is run again."""
        self._gave_way = not self._closed
        with suppress(FindingError):  # It is in the log, and no fault of the new run.
            self.close()

    def _require_open(self) -> None:
        if self._gave_way:
            raise RuntimeError(
                "this Cockpit was closed when another was made with its logpath; give each its own"
            )
        if self._closed:
            raise RuntimeError("this Cockpit is closed; make a new one, with resume=True to go on")


class _NoGraph(int):
    """False, to autograd and in comparisons. `bool` has no subclasses that could answer a call."""

    def __repr__(self) -> str:
        return "False"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "cockpit.create_graph is no method here, as it is in cockpit-for-pytorch 1.0, and is "
            "never needed. Write `with cockpit(step): loss.backward()`."
        )


def _flush_for_good(events: Events, backlog: Backlog) -> None:
    events.flush()
    backlog.flush(final=True)


def _split_target(target: Any) -> tuple[nn.Module, Any]:
    if isinstance(target, nn.Module):
        return target, None
    if isinstance(target, (list, tuple)) and target:
        has_a_loss = len(target) > 1 and _is_a_loss(target[-1])
        models, lossfunc = (target[:-1], target[-1]) if has_a_loss else (target, None)
        if all(isinstance(model, nn.Module) for model in models):
            named = ((type(unwrap(model)).__name__, model) for model in models)
            return Modules(named) if len(models) > 1 else models[0], lossfunc
    is_listed = isinstance(target, (list, tuple)) and any(isinstance(t, Tensor) for t in target)
    if is_listed or isinstance(target, Iterator):
        raise TypeError(
            "Cockpit takes a module or [model, lossfunc], not the parameters as cockpit-for-pytorch"
            ' 1.0 does. Write `Cockpit(model, "runs/a", optimizer=optimizer)`; `parameters=` '
            "selects a part of the model."
        )
    raise TypeError(f"Cockpit takes a module or [model, lossfunc], got {type(target).__name__}")


def _is_a_loss(last: Any) -> bool:
    """A module that learns, such as a discriminator, is a part of the model."""
    if not isinstance(last, nn.Module):
        return last is None or callable(last)
    is_named_so = any(kind.__name__.endswith("Loss") for kind in type(last).__mro__)
    return is_named_so or not any(weight.requires_grad for weight in last.parameters())
