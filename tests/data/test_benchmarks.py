import shutil
from pathlib import Path

import pandas as pd
import pytest

from stancelab import InputError, check, load
from stancelab.data.tables import read_table, write_table


def test_multiclimate_has_its_published_counts(get_benchmark_directory):
    rows = load(f"multiclimate:{get_benchmark_directory('multiclimate')}").rows
    counts = pd.crosstab(rows["split"], rows["label"]).loc[["train", "dev", "test"], ["neutral", "support", "oppose"]]
    assert counts.to_numpy().tolist() == [[1036, 1449, 887], [83, 204, 130], [73, 194, 153]]
    assert rows["image"].nunique() == 4209
    assert [Path(path).stem for path in rows["image"]] == rows["id"].tolist()
    assert "unreadable" not in set(rows["image_digest"])
    assert rows.set_index("id").loc["WICC-002", ["label", "context"]].tolist() == ["support", "What is Climate Change?"]


def test_tweet_stance_has_its_published_counts(get_benchmark_directory):
    result = check(f"tweet-stance:{get_benchmark_directory('tweet-stance-cot')}")
    assert result.splits == {"train": 2620, "dev": 294, "test": 1249}
    assert "Hillary Clinton" in result.targets


def test_mmsd_reads_hydrated_datasets_and_rejects_others(get_benchmark_directory, posts_file, caplog):
    row_counts = []
    for dataset_directory in sorted(get_benchmark_directory("mmsd").iterdir()):
        with pytest.raises(InputError, match=r"All [\d,]+ rows .* lack tweet_text and tweet_image.* Fetch"):
            load(f"mmsd:{dataset_directory}")
        for path in dataset_directory.glob("in-target/*/*.csv"):
            table = read_table(path, {"tweet_id"})
            table = table.assign(tweet_text="text " + table["tweet_id"], tweet_image="a.png", gpt4v_cot_response="so")
            write_table(table, hydrated_path := dataset_directory.name / path.relative_to(dataset_directory))
        shutil.copy("images/0.png", f"{dataset_directory.name}/a.png")
        posts = load(f"mmsd:{dataset_directory.name}")
        assert posts.has_column("rationale") and posts.find_broken_images().empty and posts.rows["key"].is_unique
        row_counts.append(len(posts))
    assert row_counts == [1355, 2191, 3325, 2907, 7766]
    table.iloc[:3, table.columns.get_loc("tweet_text")] = ""
    write_table(table, hydrated_path)
    assert len(check(f"mmsd:{hydrated_path.parent}").problems) == 3
    assert "3 lack tweet_text" in caplog.text
