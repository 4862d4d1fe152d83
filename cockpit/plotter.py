"""The instrument panel of a log: on screen, in a notebook, and in files."""

import os
from collections.abc import Iterable
from functools import lru_cache, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from cockpit.display.files import save_screen
from cockpit.display.notebook import NotebookOutput, running_kernel
from cockpit.display.window import LiveWindow, Prepare, notify, obstacle
from cockpit.instruments import Instrument, Readings, Screen, SeriesInstrument
from cockpit.instruments.screens import SCREENS, prepare_frames, prepare_screen
from cockpit.log import Log, log_path, read_log
from cockpit.log.paths import StrPath, expand_home, find_log, run_name, stamp, write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from cockpit.display.figure import PanelFigure


STILL_FORMATS = ("png", "pdf", "svg")
_FORMS = 'Write `cockpit.plot()`, or for a saved log `CockpitPlotter("runs/a").plot()`.'


class CockpitPlotter:
    """Draws the instrument panel. It leaves pyplot, the back end and the rcParams as they are.

    Args:
        path_or_log: Required. A log file, which is read again whenever it has changed, or a `Log`.
        secondary_screen: Whether `plot` also shows and saves the secondary screen.
        instruments: Your own, which go on the secondary screen and turn it on. A string stands
            for the plain series of that key.
    """

    def __init__(
        self,
        path_or_log: StrPath | Log | None = None,
        secondary_screen: bool = False,
        instruments: Iterable[Instrument | type[Instrument] | str] = (),
    ) -> None:
        # It has a default so that the form of cockpit-for-pytorch 1.0 gets this answer too.
        if not isinstance(path_or_log, str | os.PathLike | Log):
            raise TypeError(
                f"Expected the path of a log or a Log, not {type(path_or_log).__name__}. {_FORMS}"
            )
        # Absolute, because the window goes on reading after the script changes its folder.
        self._source = (
            path_or_log if isinstance(path_or_log, Log) else expand_home(path_or_log).absolute()
        )
        self._read_file = lru_cache(maxsize=1)(lambda path, _stamp: read_log(path))
        if isinstance(instruments, str | Instrument | type):
            instruments = [instruments]
        self.instruments = tuple(map(_as_instrument, instruments))
        self.secondary_screen = secondary_screen or bool(self.instruments)
        self._window: LiveWindow | None = None
        self._notebook: NotebookOutput | None = None

    def plot(
        self,
        show_plot: bool = True,
        save_plot: bool = False,
        savename_append: str | None = None,
        block: bool = False,
        show_log_iter: bool = False,
        discard: int | None = None,
        *,
        savedir: StrPath | None = None,
        save_format: str = "png",
    ) -> "Figure | None":
        """Show the panel, save it, or with neither only draw it.

        Args:
            show_plot: Update the live window, or the output of the notebook cell.
            save_plot: Write `<log>__primary<savename_append>.png`, and likewise `__secondary`.
            block: Return only when the window is closed.
            show_log_iter: Put the steps on a logarithmic axis.
            discard: Leave out the steps below this one.
            savedir: Where to save. By default beside the log, or else in the working folder.

        Returns:
            The primary figure, if one was drawn in this process.
        """
        if isinstance(show_plot, str | os.PathLike | Log) or hasattr(type(show_plot), "history"):
            raise TypeError(
                f"plot() does not take the run, as it does in cockpit-for-pytorch 1.0. {_FORMS}"
            )
        save_format = _known_format(save_format, STILL_FORMATS)
        _check_discard(discard)
        if not self._read_file.cache_info().currsize:
            self._log()  # Raises for a file that has never been readable.
        prepare = partial(self._prepare, show_log_iter, discard)
        shell = running_kernel() if show_plot else None
        figures = _draw(prepare) if save_plot or not show_plot else []
        if save_plot:
            for screen, figure in zip(SCREENS, figures, strict=False):
                name = f"{screen}{'' if savename_append is None else savename_append}.{save_format}"
                figure.save(self._beside_log(name, savedir))
        if shell is not None:
            self._notebook = self._notebook or NotebookOutput(shell)
            drawn = figures
            figures = self._notebook.update(lambda: drawn or _draw(prepare), block or bool(drawn))
        elif show_plot:
            self._show_in_window(prepare, block, quiet=save_plot)
        return figures[0] if figures else None

    def save(
        self,
        file: StrPath,
        screen: str = "primary",
        show_log_iter: bool = False,
        discard: int | None = None,
    ) -> Path:
        """Write one screen as PNG, PDF or SVG, or its animation as GIF, going by the suffix."""
        path = expand_home(file)
        if _known_format(path.suffix, (*STILL_FORMATS, "gif")) == "gif":
            return self.build_animation(
                path, screen=screen, show_log_iter=show_log_iter, discard=discard
            )
        run = self._readings(show_log_iter, discard)
        return save_screen(prepare_screen(screen, run, self.instruments), path)

    def build_animation(
        self,
        path: StrPath | None = None,
        duration: float = 200,
        loop: int | None = 0,
        frames: int = 24,
        *,
        screen: str = "primary",
        show_log_iter: bool = False,
        discard: int | None = None,
    ) -> Path:
        """Write a GIF in which the run unfolds on steady axes.

        Args:
            path: By default `<log>__primary.gif`, beside the log.
            duration: Milliseconds per frame.
            loop: How often to repeat: 0 for ever, None not at all.
            frames: The most frames to draw.
        """
        from cockpit.display.animation import encode_gif, moments

        file = self._beside_log(f"{screen}.gif") if path is None else expand_home(path)
        _known_format(file.suffix, ("gif",))
        if frames < 1 or not 0 < duration <= 60_000 or not 0 <= (loop or 0) < 2**16:
            raise ValueError(
                "An animation needs frames ≥ 1, a duration of up to 60,000 ms and a loop from "
                f"0 to 65,535, not frames={frames}, duration={duration} and loop={loop}."
            )
        run = self._readings(show_log_iter, discard)
        screens = prepare_frames(screen, run, moments(run, frames), self.instruments)
        return write_file(file, encode_gif(screens, duration, loop))

    def close(self) -> None:
        """Close the live window. A later `plot` opens a new one."""
        if self._window is not None:
            self._window.close()
            self._window = None
        if self._notebook is not None:
            self._notebook.finish()

    def _log(self) -> Log:
        """The log as it is now. A file is read again only if it has changed."""
        if isinstance(self._source, Log):
            return self._source
        try:
            # Taken before reading, so that a write in between leads to another read.
            version: object = stamp(find_log(self._source).stat())
        except OSError:
            version = object()
        return self._read_file(self._source, version)

    def _readings(self, show_log_iter: bool, discard: int | None) -> Readings:
        _check_discard(discard)
        return Readings(self._log(), discard, show_log_iter)

    def _prepare(self, show_log_iter: bool, discard: int | None) -> list[Screen]:
        run = self._readings(show_log_iter, discard)
        names = SCREENS if self.secondary_screen else SCREENS[:1]
        return [prepare_screen(name, run, self.instruments) for name in names]

    def _show_in_window(self, prepare: Prepare, block: bool, quiet: bool) -> None:
        # A window that its user has closed stays closed, unless there is a call that waits for it.
        if block and self._window is not None and not self._window.is_open:
            self.close()
        if self._window is None:
            if not (reason := obstacle()):
                try:
                    self._window = LiveWindow()
                except OSError as error:
                    reason = f"its process did not start ({error})"
            if self._window is None:
                if not quiet:
                    notify(reason)
                return
        self._window.update(prepare)
        if block:
            self._window.wait()
            self.close()

    def _beside_log(self, ending: str, folder: StrPath | None = None) -> Path:
        path = self._source.path if isinstance(self._source, Log) else log_path(self._source)
        if folder is None:
            folder = Path() if path is None else path.parent
        return expand_home(folder) / f"{run_name(path)}__{ending}"


def _as_instrument(given: Instrument | type[Instrument] | str) -> Instrument:
    if isinstance(given, str):
        return SeriesInstrument(given)
    if isinstance(given, type) and issubclass(given, Instrument):
        return given()
    if not isinstance(given, Instrument):
        raise TypeError(f"Expected an Instrument or a log key, not {given!r}.")
    return given


def _known_format(suffix: str, known: tuple[str, ...]) -> str:
    if (file_format := suffix.lower().removeprefix(".")) not in known:
        asked = f"as {file_format!r}" if file_format else "without a format"
        raise ValueError(f"Cannot save {asked}. The formats are: {', '.join(known)}.")
    return file_format


def _check_discard(discard: int | None) -> None:
    if discard is not None and not isinstance(discard, Real):
        raise TypeError(f"discard is the first step to show, not {discard!r}.")


def _draw(prepare: Prepare) -> "list[PanelFigure]":
    # Imported late: a process that only feeds the window never needs matplotlib.
    from cockpit.display.figure import draw_screen

    return [draw_screen(screen) for screen in prepare()]
