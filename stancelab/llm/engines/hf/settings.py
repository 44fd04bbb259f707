"""The settings of the `hf:` engine."""

from typing import Annotated, Literal

from pydantic import Field

from stancelab.llm.settings import AFFECTS_REPLIES, RaySettings


class HFSettings(RaySettings):
    tiles: Annotated[bool, AFFECTS_REPLIES] = Field(
        False, description="Let an in-process model split an image into tiles (about 10x the computation)."
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AFFECTS_REPLIES] = Field(
        "auto", description="In-process precision; `auto` is the model's own on CUDA or Ray, and otherwise float32."
    )
