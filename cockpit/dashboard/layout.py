"""Which instruments stand where, in each view of one run."""

from collections.abc import Sequence

from cockpit.dashboard.captions import name_of
from cockpit.dashboard.health import Health
from cockpit.dashboard.layer_maps import GradientMap, WeightMap
from cockpit.dashboard.timeline import Timeline
from cockpit.dashboard.wire import Json, row_json
from cockpit.instruments import Instrument, Readings
from cockpit.instruments.charts import Heading
from cockpit.instruments.screens import SCREENS, plan_screen
from cockpit.text import one_line

_TIMELINE = Timeline()
# The overview shows the first six that have data, and that the open finding does not show.
_AT_A_GLANCE = (
    *("gauge:mini_batch_loss", "gauge:train_accuracy", "layers:gradient", "gauge:grad_norm"),
    *("gauge:learning_rate", "gauge:alpha", "layers:weight", "gauge:d2init"),
)


class ViewLayout:
    """The two screens as matplotlib lays them out, and the views that only the page has.

    Attributes:
        instruments: All of them, by name.
        rows: By view.
        footnotes: By view.
    """

    def __init__(self, run: Readings) -> None:
        self.instruments: dict[str, Instrument] = {}
        self.rows: dict[str, list[Json]] = {}
        self.footnotes: dict[str, list[str]] = {}
        for screen in SCREENS:
            plan, footnotes = plan_screen(screen, run)
            self.rows[screen] = [self._row(s.instruments, s.widths, s.headings) for s in plan]
            self.footnotes[screen] = [one_line(note, 1000) for note in footnotes]
        self.health = Health(run)
        self.rows["layers"] = [self._row([GradientMap(self.health), WeightMap(self.health)])]
        self.rows["events"] = [self._row([_TIMELINE])]
        self.rows["summary"] = []
        glance = [self.instruments[name] for name in _AT_A_GLANCE if name in self.instruments]
        # Two more stand in for those that a finding shows.
        most = 8 if run.log.findings else 6
        self.rows["overview"] = [self._row([i for i in glance if i.has_data(run)][:most])]
        if run.log.events:
            self.rows["overview"].append(self._row([_TIMELINE]))

    def names(self, view: str) -> list[str]:
        return [name for row in self.rows[view] for name in row["panels"]]

    def _row(
        self,
        instruments: Sequence[Instrument],
        widths: Sequence[float] = (),
        headings: Sequence[Heading] = (),
    ) -> Json:
        named = {name_of(instrument): instrument for instrument in instruments}
        self.instruments |= named
        return row_json(list(named), widths or [1] * len(named), headings)
