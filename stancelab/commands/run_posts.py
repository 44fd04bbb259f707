"""Load a table for a trained run, so that the rows which the run knows have the splits that they had in it."""

from stancelab.commands.loading import is_exported_model
from stancelab.data import Data, DataOptions, Posts, load
from stancelab.runs.run import Run
from stancelab.runs.seen import restore_splits
from stancelab.utils.files import PathLike


def load_run_posts(run: PathLike, data: Data, options: DataOptions) -> Posts:
    """Load `data`, and restore the splits of `run` before the options `split` and `limit` select rows."""
    if is_exported_model(run):
        return load(data, **options)
    posts = load(data, **options | {"split": None, "limit": None})
    if len(posts.select_labelled()):
        posts = restore_splits(Run.open(run), posts)
    return load(posts, split=options.get("split"), limit=options.get("limit"))
