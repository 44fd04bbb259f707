"""Decide which rows are the same post or target, and which must stay together. No model reads a normalized text."""

import re
import unicodedata
from collections.abc import Iterable
from html import unescape
from itertools import pairwise

import numpy as np
import pandas as pd

from stancelab.data.codebook import find_most_common_spellings, normalize_label
from stancelab.data.images import UNREADABLE
from stancelab.utils.files import compute_digest

STOCK_FRACTION = 0.05
"""A text or an image is stock if it is in over this fraction of the distinct posts, or of the groups."""
STOCK_POST_COUNT = 10
STOCK_GROUP_COUNT = 5
"""The numbers of posts and groups that it must also exceed, so that a small table's shared images are not stock."""
MIN_TRUNCATED_LENGTH = 40
"""A shorter text that ends in an ellipsis is not matched with the texts that it is a prefix of."""

_HTML_ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,31};)?")
_INVISIBLE_CHARACTERS = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe0e\ufe0f\ufeff]")
_LINK = re.compile(r"https?://[!-~]*")
_LINK_WITHOUT_SCHEME = re.compile(r"\b(?:www\.|pic\.(?:twitter|x)\.com/|t\.co/)[!-~]+")
_PREFIXES = re.compile(r"(?:[\s']|rt\s*@(?:[^\s:]{1,80}\s*:|[a-z0-9_]+))*")
_TRUNCATION = re.compile(r"(?: h(?:t(?:t(?:ps?:?/?)?)?)?|&#?\w*)? ?…$")
_TARGET_SEPARATORS = re.compile(r"(?<=\d)([\s_./\u2010-\u2015-]+)(?=\d)|(?<!^)[\s_./\u2010-\u2015-]+")


def normalize_text(text: str) -> str:
    """Return the form in which copies of a post are equal.

    It is independent of case, spacing, `RT @user:`, links, a leading apostrophe, HTML entities and Unicode forms.
    """
    text = text.lower()
    if "&" in text:
        text = _HTML_ENTITY.sub(lambda match: unescape(f"&{match[1] or ''}"), text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE_CHARACTERS.sub("", text)).casefold()
        text = text.replace("\u2018", "'").replace("\u2019", "'").replace("\u201c", '"').replace("\u201d", '"')
    text = text.replace("...", "…")
    if "/" in text or "www." in text:
        text = _LINK_WITHOUT_SCHEME.sub(" ", _LINK.sub(" ", text))
    if text[:1] in "'r" or text[0].isspace():
        text = _PREFIXES.sub("", text, count=1)
    return " ".join(text.split())


def normalize_target(target: str) -> str:
    """Return the form in which `Gun control`, `gun_control` and `GunControl` are equal, but not `1-1` and `11`."""
    target = normalize_label(unicodedata.normalize("NFKC", target)).lstrip("'")
    return _TARGET_SEPARATORS.sub(lambda match: " " if match[1] else "", target)


def merge_target_spellings(targets: pd.Series) -> pd.Series:
    """Return `targets` with each target in its most common spelling."""
    spellings = find_most_common_spellings(targets)
    targets = targets.map({target: spellings.get(normalize_label(target), "") for target in targets.unique()})
    counts = targets.value_counts().to_dict()
    return match_targets(targets, sorted(counts, key=lambda target: (-counts[target], target)), prefer_exact=False)


def match_targets(targets: pd.Series, known_targets: Iterable[str], prefer_exact: bool = True) -> pd.Series:
    """Return `targets` with each one that is among `known_targets` in its first spelling there.

    With `prefer_exact`, a known spelling that has the same separators takes precedence.
    """
    known_targets = list(known_targets)[::-1]
    spellings = {normalize_target(target): target for target in known_targets}
    exact_spellings = {normalize_label(target): target for target in known_targets if prefer_exact}
    matches = {
        target: exact_spellings.get(normalize_label(target)) or spellings.get(normalize_target(target), target)
        for target in targets.unique()
    }
    return targets.map(matches).astype(object)


def _normalize_posts(rows: pd.DataFrame) -> list[str]:
    """Return each row's normalized text. A post that has nothing but links is identified by them."""
    texts = rows["text"].tolist()
    normalized_texts = {text: normalize_text(text) for text in set(texts)}
    return [
        normalized_texts[text] or ("" if image_digest else " ".join(text.split()))
        for text, image_digest in zip(texts, rows["image_digest"].tolist(), strict=True)
    ]


def _complete_truncated_texts(texts: list[str]) -> list[str]:
    """Replace each of `texts` that ends in an ellipsis with a text that continues it, if there is one."""
    distinct_texts = set(texts)
    prefixes = {text: text[:-12] + _TRUNCATION.sub("", text[-12:]) for text in distinct_texts if text.endswith("…")}
    prefixes = {text: prefix for text, prefix in prefixes.items() if len(prefix) >= MIN_TRUNCATED_LENGTH}
    if not prefixes:
        return texts
    complete_texts = distinct_texts - prefixes.keys()
    completions = {prefix: text for text, prefix in sorted(prefixes.items()) if prefix not in complete_texts}
    for successor, prefix in pairwise(sorted(complete_texts | completions.keys(), reverse=True)):
        if prefix in completions and successor.startswith(prefix):
            completions[prefix] = completions.get(successor, successor)
    return [completions.get(prefixes[text], prefixes[text]) if text in prefixes else text for text in texts]


def _find_stock_values(codes: np.ndarray, is_first_copy: np.ndarray, group_codes: np.ndarray) -> np.ndarray:
    """Return which rows have a stock value in `codes`, such as a logo or `[Music]`. No group has the code -1."""
    post_counts = np.bincount(codes[is_first_copy])
    pairs = np.unique((codes * len(codes) + group_codes)[group_codes >= 0])
    group_counts = np.bincount(pairs // len(codes), minlength=len(post_counts))
    max_post_count = max(STOCK_POST_COUNT, STOCK_FRACTION * post_counts.sum())
    max_group_count = max(STOCK_GROUP_COUNT, STOCK_FRACTION * (group_codes.max(initial=-1) + 1))
    is_stock: np.ndarray = (post_counts > max_post_count) | (np.minimum(post_counts, group_counts) > max_group_count)
    return is_stock[codes]


def identify_posts(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `text_id` and the `image_id` of `rows`. Rows that share either are related.

    An empty or stock text is identified together with its image. A missing, unreadable or stock image has an empty
    `image_id`. Copies of a post therefore have the same `text_id` and `image_digest`.
    """
    texts = np.array(_complete_truncated_texts(_normalize_posts(rows)), dtype=object)
    images = rows["image_digest"].to_numpy(object)
    text_codes, image_codes = pd.factorize(texts)[0], pd.factorize(images)[0]
    is_first_copy = ~pd.Index(text_codes * len(rows) + image_codes).duplicated()
    group_codes = pd.factorize(rows["group"].where(rows["group"] != ""))[0]
    is_stock_text = _find_stock_values(text_codes, is_first_copy, group_codes) | (texts == "")
    is_stock_image = _find_stock_values(image_codes, is_first_copy, group_codes)
    texts[is_stock_text] += "\n" + images[is_stock_text]
    image_ids = np.where(is_stock_image | (images == UNREADABLE), "", images)
    return pd.DataFrame({"text_id": texts, "image_id": image_ids}, rows.index, dtype=object)


def get_post_ids(rows: pd.DataFrame) -> pd.Series:
    """Return an integer for each of the identified `rows`, which is equal for copies of a post with the same target."""
    return rows.groupby(["text_id", "image_digest", "target"], sort=False).ngroup()


def compute_post_digests(rows: pd.DataFrame) -> list[str]:
    """Return a digest of each row's post and target, which identifies its copies in other tables."""
    targets = rows["target"].map({target: normalize_target(target) for target in rows["target"].unique()})
    return [compute_digest(post) for post in zip(_normalize_posts(rows), rows["image_digest"], targets, strict=True)]


def get_group_ids(rows: pd.DataFrame) -> pd.Series:
    """Return, for each of the identified `rows`, the ID of the set of rows that must stay in one split.

    That set is connected through `group`, `text_id` and `image_id`. Its ID is its most common `group` or else the
    text or image that most of its posts share, so the ID rarely changes when rows are added.
    """
    if rows.empty:
        return pd.Series(index=rows.index, dtype=object)
    is_first_copy = ~rows.duplicated(["group", "text_id", "image_digest"]).to_numpy()
    components, node_tables = np.arange(len(rows)), []
    for priority, column in enumerate(("group", "text_id", "image_id")):
        positions = np.flatnonzero(rows[column].to_numpy(object) != "")
        codes, values = pd.factorize(rows[column].to_numpy(object)[positions])
        first_positions = positions[np.unique(codes, return_index=True)[1]]
        components = _merge_components(components, positions, first_positions[codes])
        post_counts = np.bincount(codes[is_first_copy[positions]], minlength=len(values))
        ranks = priority - 3 * (post_counts + (len(rows) if column == "group" else 0))
        names = pd.Series(f"{column} " + values, dtype=object)
        node_tables.append(pd.DataFrame({"position": first_positions, "rank": ranks, "name": names}))
    nodes = pd.concat(node_tables, ignore_index=True)
    nodes["component"] = components[nodes["position"]]
    nodes = nodes[nodes["rank"] == nodes.groupby("component")["rank"].transform("min")]
    is_tied = nodes["component"].duplicated(keep=False)
    nodes = pd.concat([nodes[~is_tied], nodes[is_tied].sort_values("name").drop_duplicates("component")])
    return nodes.set_index("component")["name"].reindex(components).set_axis(rows.index)


def _merge_components(roots: np.ndarray, sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """Add edges to the disjoint-set forest `roots`. SciPy's equivalent would slow down the start of every command."""
    roots = roots.copy()
    while not np.array_equal(*(ends := (roots[sources], roots[destinations]))):
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(roots, grandparents := roots[roots]):
            roots = grandparents
    return roots


def find_leaked_rows(rows: pd.DataFrame, columns: Iterable[str] = ("text_id", "image_id", "group")) -> pd.Series:
    """Return which labelled test `rows` share a value of `columns` with a train or dev row of the same target."""
    is_labelled, is_test = (rows["label"] != "").to_numpy(), (rows["split"] == "test").to_numpy()
    target_codes, is_leaked = pd.factorize(rows["target"])[0], np.zeros(len(rows), bool)
    for column in columns:
        codes = pd.factorize(rows[column])[0] * len(rows) + target_codes
        is_leaked |= np.isin(codes, codes[is_labelled & ~is_test]) & (rows[column] != "").to_numpy()
    return pd.Series(is_leaked & is_labelled & is_test, rows.index)
