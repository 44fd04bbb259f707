import html
import unicodedata

import pandas as pd

from stancelab.data.identity import identify_posts

DECORATIONS = [
    str.upper,
    lambda text: f" {text.replace(' ', ' \n ')} ",
    lambda text: f"RT @some_user: {text}",
    lambda text: f"{text} https://t.co/Ab3{len(text)}",
    lambda text: f"'{text}",
    lambda text: html.escape(text, quote=False),
    lambda text: unicodedata.normalize("NFD", text),
]
"""Functions that change a text, but not its identity."""


def create_identified_rows(**columns):
    """Return rows with these `columns` and their identity. `image_digest` stands in for an image file."""
    rows = pd.DataFrame({"image_digest": "", "group": "", "target": "t", "label": "a", "split": "", **columns})
    return rows.assign(**identify_posts(rows))


def create_unsplit_table(row_count=200):
    """Return distinct posts with no `split` column, of which three in four have the label `a`."""
    texts = [f"post {index}" for index in range(row_count)]
    return pd.DataFrame({"text": texts, "label": ["a", "a", "a", "b"] * (row_count // 4), "target": "t"})
