import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from stancelab import InputError, combine, compare, report, score, train
from stancelab.commands.report import write_results
from stancelab.reporting.images import embed_images
from stancelab.reporting.plotting import COLUMN_WIDTH_INCHES, get_style, wrap_label
from stancelab.reporting.score_figures import plot_cascades, plot_differences, plot_learning_curves
from tests import tiny
from tests.reporting.saved_runs import create_provenance, save_trained_run


def test_results_of_a_study_include_vector_figures_of_a_columns_width(caplog):
    table = tiny.create_table(48)
    runs = [save_trained_run(table, name, 0.8) for name in ("Ωmega ⟁", "private use \U0010fffd")]
    paths = write_results(compare(contrasts=[runs]), "paper")
    assert {"report.html", "tables.tex", "contrasts.pdf", "roc.pdf", "confusion-2.pdf"} <= {path.name for path in paths}
    assert json.loads(Path("paper/results.json").read_text())["boards"][0]["planned"]
    for content in (path.read_bytes() for path in paths if path.suffix == ".pdf"):
        assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", content)[1]) == 72 * COLUMN_WIDTH_INCHES
        assert b"/Subtype /Image" not in content and b"/Type3" not in content
    assert "leaderboard.pdf shows boxes for \U0010fffd: no installed font" in caplog.text


def test_learning_curve_joins_only_the_runs_that_differ_in_their_training_rows():
    table = tiny.create_table(48)
    runs = [save_trained_run(table, "text", count / 25, train_row_count=count) for count in (24, 6, 12)]
    save_trained_run(table, "other settings", 0.5, train_row_count=3, settings={"epochs": 1})
    save_trained_run(table, "other inputs", 0.5, train_row_count=3, source=create_provenance("vllm:m"))
    ((_, _, figure),) = plot_learning_curves(compare().boards[0])
    curve, _ = figure.axes[0].lines
    assert list(curve.get_xdata()) == [6, 12, 24]
    assert list(curve.get_ydata()) == [runs[index].metrics["macro_f1"] for index in (1, 2, 0)]


def test_difference_is_labelled_with_its_subtraction():
    for name, accuracy in ("with", 1), ("without", 0.4):
        save_trained_run(tiny.create_table(48), name, accuracy)
    ((_, _, figure),) = plot_differences(compare().boards[0].tests, "ablation")
    assert figure.axes[0].texts[0].get_text() == "with minus without"
    assert figure.axes[0].lines[1].get_xdata()[0] > 0


def test_series_have_distinct_colors_and_complete_labels():
    assert len({get_style(index)["color"] for index in range(60)}) == 60
    assert wrap_label("电车" * 50 + "\x1b", 20).split() == ["电车" * 5] * 10 + ["?"]


def test_changed_image_is_not_shown_as_the_posts_image(posts_file):
    run = score(posts_file, prediction="label", name="x")
    Image.new("RGB", (8, 8)).save("images/9.png")
    images = embed_images([run], max_size=16)
    assert (len(images.urls), images.missing_count, images.max_size) == (2, 1, 16)


def test_cascade_figure_separates_dev_from_test(tiny_settings):
    table = tiny.create_table(48)
    combined = combine(train(table, "text", settings=tiny_settings | {"epochs": 1}), table, verdicts="rationale")
    dev_plot, test_plot = plot_cascades(compare().boards[0])
    (dev_axes,), (test_axes,) = dev_plot.figure.axes, test_plot.figure.axes
    assert (dev_plot.figure.get_suptitle()[:3], test_plot.figure.get_suptitle()[:4]) == ("Dev", "Test")
    assert list(dev_axes.lines[0].get_ydata()) == combined.dev_cascade.metrics["macro_f1"]
    assert test_axes.lines[0].get_ydata()[-1] == pytest.approx(combined.metrics["macro_f1"])


def test_unloadable_model_is_an_error_only_if_explanations_were_requested(tiny_settings, caplog):
    shutil.copytree(tiny_settings["text_encoder"], "encoder")
    train(tiny.create_table(12), "tmpt", settings=tiny_settings | {"text_encoder": "encoder", "epochs": 1})
    shutil.rmtree("encoder")
    report(out="report.html", explain="none")
    assert "Omitting" not in caplog.text
    assert report(out="report.html").out.exists()
    assert "Omitting the attention weights of tmpt" in caplog.text
    with pytest.raises(InputError, match="encoder"):
        report(out="report.html", explain="p9")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "report.pdf"}, "must end in .html"),
        ({"out": "report.html", "explain": "p0"}, "has the id p0"),
        ({"out": "report.html", "image_size": 0}, "at least 1"),
    ],
)
def test_invalid_option_raises(options, message):
    table = tiny.create_table(12)
    score(table, table.assign(prediction="favor"), name="x")
    with pytest.raises(InputError, match=message):
        report(**options)
