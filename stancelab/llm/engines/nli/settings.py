"""The settings of the `nli:` engine."""

from typing import Annotated

from pydantic import Field

from stancelab.llm.settings import AFFECTS_REPLIES, LLM


class NLISettings(LLM):
    entailment_threshold: Annotated[float, AFFECTS_REPLIES] = Field(
        -3.5, description="Log-odds of entailment that a hypothesis must exceed, or else the label is the neutral one."
    )
    calibration_temperature: Annotated[float, AFFECTS_REPLIES] = Field(
        3.0, gt=0, description="Divisor of the log-odds of entailment, before they become label probabilities."
    )
