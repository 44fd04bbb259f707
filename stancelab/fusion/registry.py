"""The models by name. Importing this module does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stancelab.data import Posts
from stancelab.fusion import settings
from stancelab.fusion.derived_inputs import describe_derived_inputs
from stancelab.utils.errors import InputError
from stancelab.utils.registry import Registry


@dataclass(frozen=True)
class ModelDefinition:
    """What must be known about a model to plan a training before the model is loaded."""

    model_class: type | str
    """A subclass of `StanceModel`, or its `"module:Class"`, which is imported when the model is built."""
    settings_class: type[settings.Settings] = settings.Settings
    default_columns: tuple[str, ...] = ()
    """The columns that the model reads besides the text, unless `use` names others."""
    has_optional_columns: bool = False
    """Whether the model accepts empty cells in its columns, and a table that lacks some of `default_columns`."""
    reads_text: bool = True
    reads_image: bool = True
    is_joint: bool = False
    """Whether `text_encoder` names one pretrained model that encodes the image too."""
    has_explanations: bool = False
    """Whether the model implements `explain`."""
    describe_inputs: Callable[[Posts, Sequence[str]], dict[str, Any]] | None = None
    """For a model that reads more than posts, labels and columns, such as groups: a function of the posts and the
    columns that returns those inputs by name, as JSON values. They become part of a training's key."""


_PACKAGE = "stancelab.fusion.models"

MODELS = Registry[ModelDefinition](
    "model",
    {
        "auto": ModelDefinition(
            f"{_PACKAGE}.auto.model:Auto",
            settings.AutoSettings,
            ("context", "summary", "caption", "verdict", "rationale"),
            has_optional_columns=True,
            describe_inputs=describe_derived_inputs,
        ),
        "tmpt": ModelDefinition(f"{_PACKAGE}.tmpt:TMPT", settings.TMPTSettings, has_explanations=True),
        "dime": ModelDefinition(f"{_PACKAGE}.dime:DiME", settings.DiMESettings, ("rationale",)),
        "jtmo": ModelDefinition(f"{_PACKAGE}.jtmo:JTMo", settings.JTMoSettings, ("summary", "caption")),
        "text": ModelDefinition(f"{_PACKAGE}.baselines:TextOnly", reads_image=False),
        "image": ModelDefinition(f"{_PACKAGE}.baselines:ImageOnly", reads_text=False),
        "concat": ModelDefinition(f"{_PACKAGE}.baselines:Concat"),
        "clip": ModelDefinition(f"{_PACKAGE}.baselines:Concat", settings.CLIPSettings),
        "memeclip": ModelDefinition(f"{_PACKAGE}.memeclip:MemeCLIP", settings.MemeCLIPSettings),
        "fakefind": ModelDefinition(f"{_PACKAGE}.fakefind:Fakefind", settings.FakefindSettings),
        "vilt": ModelDefinition(f"{_PACKAGE}.joint:ViLT", settings.ViLTSettings, is_joint=True),
        "blip": ModelDefinition(f"{_PACKAGE}.joint:BLIP", settings.BLIPSettings, is_joint=True),
    },
)


def register_model(name: str, definition: ModelDefinition) -> None:
    """Make a model available to `StanceClassifier` and every command in this process.

    An installed package can declare the definition as an entry point in the group `stancelab.models` instead.

    Args:
        name: The value of `model` that selects it.
        definition: Its class, settings and inputs.

    Example:
        >>> stancelab.register_model("my-model", ModelDefinition(MyModel, reads_image=False))
    """
    if not isinstance(definition, ModelDefinition):
        raise InputError(f"definition must be a ModelDefinition, such as ModelDefinition(MyModel); got {definition!r}.")
    MODELS.register(name, definition)
