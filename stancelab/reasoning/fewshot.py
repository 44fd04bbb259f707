"""Select few-shot examples: balanced, from train, the same for every post, and never related to the post."""

import logging
from collections.abc import Iterable
from itertools import chain

import pandas as pd

from stancelab.data import Posts
from stancelab.data.authorship import find_generated_labels
from stancelab.data.identity import compute_post_digests, get_group_ids, identify_posts
from stancelab.data.verdicts import get_choices
from stancelab.llm.messages import Message
from stancelab.llm.task import FewShotExamples, Task
from stancelab.reasoning.validation import check_task_inputs
from stancelab.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

CANDIDATE_FACTOR = 10
"""Images are decoded only for this many candidates of each label, times the number of examples."""


def select_examples(posts: Posts, rows: pd.Index, task: Task, count: int) -> FewShotExamples:
    """Return `count` examples from the train rows of `posts`, each as the prompt of `task` and its gold answer.

    Each of `rows` that is in an example's group, which includes its copies, gets another example of that label.
    """
    group_ids = get_group_ids(posts.rows.assign(**identify_posts(posts.rows)))
    candidates = _rank_candidates(posts, group_ids, task, count)
    if len(candidates) < count:
        raise InputError(
            f"--num-fewshot is {count}, but {posts.name} has {len(candidates)} usable train row(s). That excludes "
            "copies, broken images, labels that a model wrote, and the rows that move to dev if the table has none."
        )
    selected = candidates.index[:count].tolist()
    _warn_about_imbalance(candidates["label"][:count], posts.codebook.names)
    replaced = {group_id: _replace_group(candidates, count, group_id) for group_id in set(group_ids[selected])}
    turns = _create_turns(posts.where(posts.rows.index.isin([*selected, *chain(*replaced.values())])), task)

    def join_turns(indices: Iterable[int]) -> tuple[Message, ...]:
        return tuple(chain.from_iterable(turns[index] for index in indices))

    messages_by_group = {group_id: join_turns(indices) for group_id, indices in replaced.items()}
    related_ids = group_ids[group_ids.index.isin(rows) & group_ids.isin(replaced)]
    if short_count := sum(len(replaced[group_id]) < count for group_id in related_ids):
        logger.warning(
            f"{short_count:,} row(s) get fewer examples, because too few train rows are outside their group."
        )
    return FewShotExamples(
        join_turns(selected), {index: messages_by_group[group_id] for index, group_id in related_ids.to_dict().items()}
    )


def _rank_candidates(posts: Posts, group_ids: pd.Series, task: Task, count: int) -> pd.DataFrame:
    """Return the `label` and `group_id` of usable train rows, with the labels in rotation.

    The order is by a digest of the post, so it survives sorting the table, and mostly survives adding rows. Each
    group's first post precedes the second of any group.
    """
    train = posts.select_labelled("train")
    is_usable = (train.rows["text"] != "") | ((train.rows["image"] != "") & task.uses_image)
    train = train.where(is_usable & (train.rows["target"] != "") & ~find_generated_labels(train))
    rows = train.rows[["label"]].assign(group_id=group_ids[train.rows.index], digest=compute_post_digests(train.rows))
    rows = rows[rows.groupby("digest")["label"].transform("nunique") == 1]
    rows = rows.assign(key=train.rows["key"][rows.index]).sort_values(["digest", "key"]).drop_duplicates("digest")
    rows = rows.iloc[rows.groupby(["label", "group_id"]).cumcount().argsort(kind="stable")]
    rows = rows.groupby("label").head(CANDIDATE_FACTOR * count)
    if task.uses_image:
        rows = rows.drop(train.where(train.rows.index.isin(rows.index)).find_broken_images().index)
    return rows.iloc[rows.groupby("label").cumcount().argsort(kind="stable")]


def _replace_group(candidates: pd.DataFrame, count: int, group_id: str) -> list[int]:
    """Return the first `count` candidates, with a later one in place of each that is in the group `group_id`."""
    spare_labels = candidates[count:].loc[lambda rows: rows["group_id"] != group_id, "label"].to_dict()
    indices = []
    for index, label, candidate_group_id in candidates[["label", "group_id"]][:count].itertuples():
        if candidate_group_id != group_id:
            indices.append(index)
        elif spare_labels:
            indices.append(min(spare_labels, key=lambda spare: spare_labels[spare] != label))
            del spare_labels[indices[-1]]
    return indices


def _create_turns(examples: Posts, task: Task) -> dict[int, tuple[Message, Message]]:
    """Return the user's and the assistant's turn of each of `examples`, by row index."""
    check_task_inputs(task, examples)
    answers = {label: choice for choice, label in get_choices(examples.codebook).items()}
    return {
        index: (message, Message("assistant", (answers[label],)))
        for (index, label), message in zip(
            examples.rows["label"].to_dict().items(), task.create_messages(examples), strict=True
        )
    }


def _warn_about_imbalance(labels: pd.Series, names: list[str]) -> None:
    counts = labels.value_counts().reindex(names, fill_value=0)
    if counts.max() - counts.min() > 1 or not counts.min():
        listing = format_list([f"{name} {count}" for name, count in counts.items()])
        logger.warning(f"The few-shot examples do not cover the labels evenly: {listing}.")
