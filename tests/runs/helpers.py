"""Create runs without a model."""

import pandas as pd


def create_predictions(table, abstention_count=0):
    """Return correct predictions for the test rows of `table`, of which the first `abstention_count` are blank."""
    test = table[table["split"] == "test"]
    labels = [""] * abstention_count + test["label"].tolist()[abstention_count:]
    return pd.DataFrame({"id": test["id"], "prediction": labels})
