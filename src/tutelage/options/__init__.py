"""The one definition of each option, from which come the Python signatures, the commands and the reference."""

from tutelage.options.alignment import ScoreOptions
from tutelage.options.backends import BackendOptions
from tutelage.options.base import Options, takes
from tutelage.options.benchmark import BenchmarkOptions, EvaluateOptions, GradeOptions
from tutelage.options.data import DataOptions
from tutelage.options.export import ExportOptions, PushOptions
from tutelage.options.finetune import FinetuneOptions
from tutelage.options.model import ModelOptions
from tutelage.options.recipes import RowsOptions
from tutelage.options.sampling import CostOptions, GenerateOptions, InferenceOptions
from tutelage.options.schedule import ScheduleOptions
from tutelage.options.serving import ServeOptions

__all__ = [
    "BackendOptions",
    "BenchmarkOptions",
    "CostOptions",
    "DataOptions",
    "EvaluateOptions",
    "ExportOptions",
    "FinetuneOptions",
    "GenerateOptions",
    "GradeOptions",
    "InferenceOptions",
    "ModelOptions",
    "Options",
    "PushOptions",
    "RowsOptions",
    "ScheduleOptions",
    "ScoreOptions",
    "ServeOptions",
    "takes",
]
