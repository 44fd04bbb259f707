"""Score a table of any size with several models, in chunks, while the next chunk's images are decoded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from stancelab.data import Posts
from stancelab.data.images import ImageError
from stancelab.fusion.model import StanceModel, get_image_files
from stancelab.fusion.scoring import Scores, score_dataset
from stancelab.utils.errors import InputError
from stancelab.utils.progress import track_progress

CHUNK_SIZE = 2048


@contextmanager
def report_broken_images(*parts: Posts) -> Iterator[None]:
    """Raise an `ImageError` as an `InputError` that lists every row of `parts` whose image is broken."""
    try:
        yield
    except ImageError as error:
        posts = replace(parts[0], rows=pd.concat([part.rows for part in parts]))
        posts.drop_invalid(posts.find_broken_images(), skip_bad=False)
        raise InputError(f"An image changed while it was being read: {error}.") from None


def score_posts(models: Sequence[StanceModel], posts: Posts, feature_count: int = 0) -> list[Scores]:
    """Return each model's scores in row order, with the features of the first `feature_count` rows.

    Models that were built with the same resources decode each image, and run their frozen layers, once.
    """
    if not len(posts):
        return [Scores(np.zeros((0, len(model.info.labels))), {}, np.zeros((0, 0))) for model in models]
    chunks = [replace(posts, rows=posts.rows[start : start + CHUNK_SIZE]) for start in range(0, len(posts), CHUNK_SIZE)]
    parts: list[list[Scores]] = [[] for _ in models]

    def prefetch_images(chunk_index: int) -> None:
        for chunk in chunks[chunk_index : chunk_index + 1]:
            for model in models:
                model.prefetch_images(list(filter(None, get_image_files(chunk))))

    with report_broken_images(posts), track_progress("Scoring", len(posts) if len(chunks) > 1 else 0) as advance:
        prefetch_images(0)
        for index, chunk in enumerate(chunks):
            prefetch_images(index + 1)
            for model, model_parts in zip(models, parts, strict=True):
                dataset = model.create_dataset(model.read_posts(chunk))
                model_parts.append(score_dataset(model, dataset, feature_count))
            for model in models:
                model.resources.clear_inputs()
            advance(len(chunk))
    results = [Scores.concatenate(model_parts) for model_parts in parts]
    return [replace(scores, features=scores.features[:feature_count]) for scores in results]
