"""Multimodal stance detection: cached LLM rationales, fusion models, and fair comparisons.

Each public name is imported on first use, so that `import stancelab` is fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stancelab.utils.errors import EngineError as EngineError
from stancelab.utils.errors import InputError as InputError
from stancelab.utils.errors import StancelabError as StancelabError
from stancelab.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from stancelab.commands.ablate import ablate as ablate
    from stancelab.commands.agreement import compute_agreement as compute_agreement
    from stancelab.commands.check import check as check
    from stancelab.commands.combine import combine as combine
    from stancelab.commands.compare import compare as compare
    from stancelab.commands.demo import demo as demo
    from stancelab.commands.export import export_model as export_model
    from stancelab.commands.generate import generate as generate
    from stancelab.commands.merge_labels import merge_labels as merge_labels
    from stancelab.commands.predict import predict as predict
    from stancelab.commands.prevalence import prevalence as prevalence
    from stancelab.commands.report import report as report
    from stancelab.commands.run import run as run
    from stancelab.commands.sample import sample_posts as sample_posts
    from stancelab.commands.score import score as score
    from stancelab.commands.train import train as train
    from stancelab.commands.zeroshot import zeroshot as zeroshot
    from stancelab.data import Codebook as Codebook
    from stancelab.data import load as load
    from stancelab.data.columns import ColumnSpec as ColumnSpec
    from stancelab.fusion.classifier import StanceClassifier as StanceClassifier
    from stancelab.fusion.encoders import ImageBranch as ImageBranch
    from stancelab.fusion.encoders import TextEncoder as TextEncoder
    from stancelab.fusion.inputs.tokenization import TextInput as TextInput
    from stancelab.fusion.model import StanceModel as StanceModel
    from stancelab.fusion.module import ModelOutput as ModelOutput
    from stancelab.fusion.records import EpochResult as EpochResult
    from stancelab.fusion.registry import ModelDefinition as ModelDefinition
    from stancelab.fusion.registry import register_model as register_model
    from stancelab.fusion.settings import Settings as Settings
    from stancelab.llm.budget import Budget as Budget
    from stancelab.llm.engine import Engine as Engine
    from stancelab.llm.job import Job as Job
    from stancelab.llm.messages import Reply as Reply
    from stancelab.llm.messages import Request as Request
    from stancelab.llm.messages import RequestError as RequestError
    from stancelab.llm.registry import register_engine as register_engine
    from stancelab.llm.settings import AFFECTS_REPLIES as AFFECTS_REPLIES
    from stancelab.llm.settings import LLM as LLM
    from stancelab.llm.task import Task as Task
    from stancelab.llm.template import Template as Template
    from stancelab.reasoning.annotator import Annotator as Annotator
    from stancelab.reasoning.registry import register_task as register_task
    from stancelab.runs.run import Run as Run

_MODULES = {
    "AFFECTS_REPLIES": "llm.settings",
    "Annotator": "reasoning.annotator",
    "Budget": "llm.budget",
    "Codebook": "data",
    "ColumnSpec": "data.columns",
    "Engine": "llm.engine",
    "EpochResult": "fusion.records",
    "ImageBranch": "fusion.encoders",
    "Job": "llm.job",
    "LLM": "llm.settings",
    "ModelDefinition": "fusion.registry",
    "ModelOutput": "fusion.module",
    "Reply": "llm.messages",
    "Request": "llm.messages",
    "RequestError": "llm.messages",
    "Run": "runs.run",
    "Settings": "fusion.settings",
    "StanceClassifier": "fusion.classifier",
    "StanceModel": "fusion.model",
    "Task": "llm.task",
    "Template": "llm.template",
    "TextEncoder": "fusion.encoders",
    "TextInput": "fusion.inputs.tokenization",
    "ablate": "commands.ablate",
    "check": "commands.check",
    "combine": "commands.combine",
    "compare": "commands.compare",
    "compute_agreement": "commands.agreement",
    "demo": "commands.demo",
    "export_model": "commands.export",
    "generate": "commands.generate",
    "load": "data",
    "merge_labels": "commands.merge_labels",
    "predict": "commands.predict",
    "prevalence": "commands.prevalence",
    "register_engine": "llm.registry",
    "register_model": "fusion.registry",
    "register_task": "reasoning.registry",
    "report": "commands.report",
    "run": "commands.run",
    "sample_posts": "commands.sample",
    "score": "commands.score",
    "train": "commands.train",
    "zeroshot": "commands.zeroshot",
}
__all__ = ["EngineError", "InputError", "StancelabError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "cache":
        return import_module("stancelab.cache")
    if name not in _MODULES:
        raise AttributeError(f"module 'stancelab' has no attribute {name!r}")
    return getattr(import_module(f"stancelab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "cache"]
