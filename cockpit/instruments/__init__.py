"""From a log to panels of plain data, which any back end can draw."""

from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Chart, Milestones, Notice, Panel, Screen
from cockpit.instruments.instrument import Instrument, NothingToShow, SeriesInstrument
from cockpit.instruments.layers import PerTensorGauge
from cockpit.instruments.marks import Band, Bars, Heatmap, Line, Points, Rule
from cockpit.instruments.readings import Readings, total, total_norm
from cockpit.instruments.screens import prepare_frames, prepare_screen
from cockpit.instruments.series import Series

__all__ = [
    "Axis",
    "Band",
    "Bars",
    "Chart",
    "Heatmap",
    "Instrument",
    "Line",
    "Milestones",
    "NothingToShow",
    "Notice",
    "Panel",
    "PerTensorGauge",
    "Points",
    "Readings",
    "Rule",
    "Screen",
    "Series",
    "SeriesInstrument",
    "prepare_frames",
    "prepare_screen",
    "total",
    "total_norm",
]
