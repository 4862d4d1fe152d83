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
from cockpit.quantities.alpha import Alpha
from cockpit.quantities.base import Entries, Quantity, Step, TwoStepQuantity, UpdateQuantity
from cockpit.quantities.basic import (
    Activations,
    AttentionLogits,
    Distance,
    GradNorm,
    Loss,
    Parameters,
    Time,
    UpdateRatio,
    UpdateSize,
)
from cockpit.quantities.configurations import configuration
from cockpit.quantities.curvature import (
    BatchSharpness,
    HessMaxEV,
    HessSpectrum,
    HessTrace,
    Stability,
    TICDiag,
    TICTrace,
)
from cockpit.quantities.histograms import GradHist1d, GradHist2d
from cockpit.quantities.noise import (
    CABS,
    EarlyStopping,
    InnerTest,
    MeanGSNR,
    NoiseScale,
    NormTest,
    OrthoTest,
    SampleInfluence,
)
from cockpit.vectors import Vector

__all__ = [
    "CABS",
    "Activations",
    "Alpha",
    "AttentionLogits",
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
