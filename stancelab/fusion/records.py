"""What training reports and a saved model stores. The aliases are the stored keys."""

from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, Field


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class DatasetInfo(_Record):
    """The properties of the training data that determine a model's architecture and inputs."""

    labels: list[str] = Field(alias="labels")
    targets: list[str] = Field(alias="targets")
    has_images: bool = Field(alias="has_images")
    columns: list[str] = Field(default=[], alias="columns")
    """The text inputs besides the post itself, in the order in which the model reads them."""
    column_tasks: dict[str, str] = Field(default={}, alias="column_tasks", exclude_if=lambda tasks: not tasks)
    """The task that wrote each of `columns` that is not named after its task."""
    probed_targets: list[str] = Field(default=[], alias="probed_targets")
    """The targets that have enough training rows for their own image probe."""
    max_image_size: int | None = Field(default=None, alias="max_image_size")
    """The longest side to which an image is downscaled before the encoder's own resizing, if any."""
    encoder_checksums: dict[str, dict[str, str]] = Field(default={}, alias="encoder_checksums")
    """The checksum of each vocabulary and config file, by the setting that names the encoder and by file name."""


class EpochResult(_Record):
    """The mean training loss and the dev scores of one epoch. `epoch` counts from 1."""

    epoch: int = Field(alias="epoch")
    loss: float = Field(alias="loss")
    dev_macro_f1: float = Field(alias="dev_macro_f1")
    dev_loss: float = Field(alias="dev_loss")
    seconds: float = Field(alias="seconds")


type TrainingCallback = Callable[[EpochResult], None]
"""Called after each epoch of each model that is trained."""
