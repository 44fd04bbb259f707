import gc
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict

from stancelab import InputError, StanceClassifier, predict, train
from stancelab.fusion import fitting, inference
from tests import tiny

CODEBOOK = {"labels": {"neutral": "No stance.", "favor": "Supports it.", "against": "Opposes it."}}


@pytest.fixture
def X():
    table = tiny.create_table(120, signal_column="text")
    return table[["text", "target"]].set_axis([f"post {index % 50}" for index in range(120)])


@pytest.fixture
def y():
    return tiny.create_table(120)["label"]


@pytest.fixture
def classifier(tiny_settings):
    return StanceClassifier("text", tiny_settings | {"epochs": 6})


@pytest.fixture
def quick_classifier(tiny_settings):
    return StanceClassifier("text", tiny_settings | {"epochs": 1})


@pytest.fixture
def record_calls(monkeypatch):
    """Return a function that wraps `module.name`, and returns the list of the positional arguments of its calls."""

    def wrap_function(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
        return calls

    return wrap_function


def test_predictions_are_in_row_order_for_any_index(classifier, X, y):
    assert classifier.fit(X, y) is classifier
    assert classifier.classes_.tolist() == ["against", "favor", "neutral"]
    predictions, probabilities = classifier.predict(X), classifier.predict_proba(X)
    assert classifier.score(X, y) == classifier.score(X.assign(label=y.to_numpy())) == (predictions == y).mean() > 0.9
    assert predictions.tolist() == classifier.classes_[probabilities.argmax(axis=1)].tolist()
    assert classifier.predict_proba(X[::-1])[::-1] == pytest.approx(probabilities, abs=1e-5)
    multi_indexed = X.set_axis(pd.MultiIndex.from_product([range(60), ["a", "b"]]))
    assert classifier.predict(multi_indexed).tolist() == predictions.tolist()
    assert (classifier.predict(X[:0]).shape, classifier.predict_proba(X[:0]).shape) == ((0,), (0, 3))


@pytest.mark.parametrize("classes", [[-1, 2, 10], [False, True], [0.5, 1.0]])
def test_labels_keep_their_type_and_order_after_saving(quick_classifier, X, classes):
    y = np.resize(classes[::-1], len(X))
    quick_classifier.fit(X, y).save_pretrained("model")
    for fitted in (quick_classifier, StanceClassifier.from_pretrained("model")):
        assert fitted.classes_.tolist() == classes
        assert fitted.predict(X).dtype == y.dtype


def test_classes_are_sorted_and_observed_whatever_the_codebook_lists(classifier, X, y):
    is_kept = (y != "neutral").to_numpy()
    classifier.set_params(codebook=CODEBOOK).fit(X[is_kept], y[is_kept])
    assert classifier.classes_.tolist() == ["against", "favor"]
    assert classifier.predict_proba(X).sum(axis=1) == pytest.approx(1)
    assert classifier.score(X[is_kept], y[is_kept]) > 0.9


def test_y_replaces_the_label_column_and_unlabelled_rows_are_skipped(quick_classifier, X, y):
    y = y.where(y.index % 4 > 0)
    expected = quick_classifier.fit(X.assign(label=y.to_numpy())).predict_proba(X)
    X = X.rename(columns={"text": "tweet"}).drop(columns="target").assign(label=range(120))
    quick_classifier.set_params(columns={"text": "tweet"}, target="trams").fit(X, y)
    assert quick_classifier.classes_.tolist() == sorted(tiny.LABELS)
    assert np.array_equal(quick_classifier.predict_proba(X), expected)


def test_only_a_dev_set_of_whole_groups_is_held_out(quick_classifier, X, y, record_calls):
    calls = record_calls(fitting, "fit_model")
    quick_classifier.fit(X.assign(group=np.arange(120) // 3), y)
    ((*_, train_posts, dev_posts, _),) = calls
    assert len(train_posts) + len(dev_posts) == 120 and len(dev_posts) == pytest.approx(15, rel=0.35)
    assert not set(train_posts.rows["group"]) & set(dev_posts.rows["group"])


def test_split_column_gives_the_model_of_train(tiny_settings, caplog):
    table, settings = tiny.create_table(48), tiny_settings | {"epochs": 2}
    run = train(table, "dime", settings=settings, seeds="1,2")
    expected = predict(run, table).table.filter(like="p_").to_numpy()
    classifier = StanceClassifier("dime", settings, seeds=[1, 2]).fit(table)
    assert "12 row(s) have split='test', and are not trained on" in caplog.text
    assert classifier.predict_proba(table) == pytest.approx(expected, abs=1e-6)
    assert StanceClassifier.from_pretrained(run).predict_proba(table) == pytest.approx(expected, abs=1e-6)


def test_weights_load_once_and_all_seeds_are_scored_together(quick_classifier, X, y, record_calls):
    epochs = []
    quick_classifier.set_params(seeds="1,2,3", callback=epochs.append).fit(X, y).save_pretrained("model")
    assert [result.epoch for result in epochs] == [1, 1, 1]
    load_calls, score_calls = record_calls(fitting, "load_model"), record_calls(inference, "score_posts")
    expected = quick_classifier.predict_proba(X)
    loaded = StanceClassifier.from_pretrained("model")
    loaded.save_pretrained("model")
    for _ in range(2):
        assert loaded.predict_proba(X) == pytest.approx(expected, abs=1e-6)
    assert len(load_calls) == 3
    assert [len(models) for models, _ in score_calls] == [3, 3, 3]


def test_no_files_remain_and_nothing_is_printed(tiny_settings, X, y, tmp_path, monkeypatch, capfd):
    StanceClassifier("text", tiny_settings | {"epochs": 1}).fit(X, y)  # torch creates its own directories once.
    capfd.readouterr()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    StanceClassifier("text", tiny_settings | {"epochs": 1, "tune_text": False}).fit(X, y).predict(X)
    gc.collect()
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def test_cache_keeps_frozen_features(quick_classifier, X, y):
    quick_classifier.set_params(cache="features", settings__tune_text=False).fit(X, y)
    assert Path("features/features").is_dir()


def test_clone_keeps_the_parameters_but_not_the_model(quick_classifier, X, y):
    copy = clone(quick_classifier.set_params(use="none", seeds=[1, 2]).fit(X, y))
    assert is_classifier(copy)
    assert copy.get_params() == quick_classifier.get_params()
    assert not hasattr(copy, "classes_")
    for method in (copy.predict, copy.predict_proba, copy.score, copy.save_pretrained):
        with pytest.raises(NotFittedError):
            method(X)


def test_pickled_classifier_gives_the_same_probabilities(quick_classifier, X, y):
    expected = quick_classifier.fit(X, y).predict_proba(X)
    assert pickle.loads(pickle.dumps(quick_classifier)).predict_proba(X) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("codebook", "n_jobs"), [(None, 2), (CODEBOOK, None)])
def test_cross_val_predict_returns_probabilities_in_class_order(classifier, X, y, codebook, n_jobs):
    classifier.set_params(codebook=codebook, settings__epochs=12)
    probabilities = cross_val_predict(classifier, X, y, cv=2, method="predict_proba", n_jobs=n_jobs)
    assert (np.unique(y)[probabilities.argmax(axis=1)] == y).mean() > 0.8


def test_cross_val_predict_reads_the_label_column(quick_classifier, X, y):
    assert set(cross_val_predict(quick_classifier, X.assign(label=y.to_numpy()), cv=2)) <= set(y)


def test_grid_search_sets_one_setting_or_all(classifier, X, y):
    settings = dict(classifier.settings)
    grid = [{"settings__lr_text": [1e-9, 3e-3], "settings__epochs": [12]}, {"settings": [settings | {"epochs": 1}]}]
    search = GridSearchCV(classifier, grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_params_ == {"settings__lr_text": 3e-3, "settings__epochs": 12}
    assert search.score(X, y) > 0.9
    assert classifier.settings == settings


def test_default_model_reads_the_columns_that_x_has(tiny_default_encoders):
    table = tiny.create_table(120).drop(columns=["split", "summary", "caption"])
    classifier = StanceClassifier(settings={"tune_text": False}).fit(table)
    assert classifier.score(table) > 0.9
    with pytest.raises(InputError, match="reads the column 'rationale'"):
        classifier.predict(table[["text"]])


def test_invalid_input_is_rejected(quick_classifier, X, y):
    for message, arguments in {
        "X must be a DataFrame": (X["text"].tolist(), y),
        "one label for each of the 120 rows": (X, y[:5]),
        "no labelled row": (X,),
        "two labels or more": (X, ["favor"] * 120),
        "all strings or all numbers": (X, ["favor", 1] * 60),
        "no labelled train rows": (X.assign(split="test"), y),
    }.items():
        with pytest.raises(InputError, match=message):
            quick_classifier.fit(*arguments)
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        quick_classifier.set_params(settings__epoch=1).fit(X, y)
