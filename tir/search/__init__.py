"""Finds schedules: a beam search over a light tree of integer boxes, priced by a learned model."""

from tir.search.autoscheduler import Candidate, Search, autoschedule
from tir.search.features import FEATURES
from tir.search.model import CostModel, LearnedModel
from tir.search.options import Options

__all__ = ["FEATURES", "Candidate", "CostModel", "LearnedModel", "Options", "Search", "autoschedule"]
