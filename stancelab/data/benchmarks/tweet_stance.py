"""Read TweetEval stance (Mohammad et al., 2016) with GPT-3.5's rationales (Gatto, Sharif and Preum, 2023)."""

from pathlib import Path

import pandas as pd

from stancelab.data.splits import SPLITS
from stancelab.data.tables import read_table

TARGET_BY_TOPIC = {
    "abortion": "Legalization of Abortion",
    "atheism": "Atheism",
    "climate": "Climate Change is a Real Concern",
    "feminist": "Feminist Movement",
    "hillary": "Hillary Clinton",
}
LABEL_BY_CODE = {"0": "none", "1": "against", "2": "favor"}


def _read_split(directory: Path, split: str) -> pd.DataFrame:
    table = read_table(directory / f"Tweet-Eval-{split.title()}-ChatGPT.csv").reset_index(drop=True)
    return pd.DataFrame(
        {
            "id": [f"{split}-{number}" for number in range(1, len(table) + 1)],
            "text": table["text"],
            "target": table["topic"].replace(TARGET_BY_TOPIC),
            "label": table["label"].replace(LABEL_BY_CODE),
            "split": split,
            "rationale": table["COT"],
            "verdict": table["0-Shot"].str.replace(r"^(YES|NO)\b", r"[\1]", regex=True),
        }
    )


def read_tweet_stance(directory: Path) -> tuple[pd.DataFrame, str]:
    """Read the three `Tweet-Eval-*-ChatGPT.csv` files in `directory`."""
    return pd.concat([_read_split(directory, split) for split in SPLITS]), "tweet-stance"
