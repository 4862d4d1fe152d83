"""The formulas that Cockpit tracks, and what it takes to write another. See docs/extending.md."""

from cockpit.engines.curvature import HessianDiagonal, HessianProducts, HessianTrace
from cockpit.engines.needs import (
    BatchSize,
    Direction,
    InitialWeights,
    Projections,
    SampleIds,
    SampleLosses,
    SecondMoment,
    SquaredNorms,
)
from cockpit.errors import Skip
from cockpit.quantities.activations import Activations
from cockpit.quantities.alpha import Alpha
from cockpit.quantities.base import Entries, Quantity, TwoStepQuantity, UpdateQuantity
from cockpit.quantities.basic import (
    Distance,
    GradNorm,
    Loss,
    Parameters,
    Time,
    UpdateRatio,
    UpdateSize,
)
from cockpit.quantities.configurations import configuration
from cockpit.quantities.curvature import HessTrace, TICDiag, TICTrace
from cockpit.quantities.gradient_tests import InnerTest, NormTest, OrthoTest
from cockpit.quantities.histograms import GradHist1d, GradHist2d
from cockpit.quantities.noise import CABS, EarlyStopping, MeanGSNR, NoiseScale, SampleInfluence
from cockpit.quantities.sharpness import BatchSharpness, HessMaxEV, HessSpectrum, Stability
from cockpit.quantities.step import Step
from cockpit.vectors import Vector

__all__ = [
    "CABS",
    "Activations",
    "Alpha",
    "BatchSharpness",
    "BatchSize",
    "Direction",
    "Distance",
    "EarlyStopping",
    "Entries",
    "GradHist1d",
    "GradHist2d",
    "GradNorm",
    "HessMaxEV",
    "HessSpectrum",
    "HessTrace",
    "HessianDiagonal",
    "HessianProducts",
    "HessianTrace",
    "InitialWeights",
    "InnerTest",
    "Loss",
    "MeanGSNR",
    "NoiseScale",
    "NormTest",
    "OrthoTest",
    "Parameters",
    "Projections",
    "Quantity",
    "SampleIds",
    "SampleInfluence",
    "SampleLosses",
    "SecondMoment",
    "Skip",
    "SquaredNorms",
    "Stability",
    "Step",
    "TICDiag",
    "TICTrace",
    "Time",
    "TwoStepQuantity",
    "UpdateQuantity",
    "UpdateRatio",
    "UpdateSize",
    "Vector",
    "configuration",
]
