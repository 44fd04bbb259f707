"""The report in a real browser. The tests share one page, and all but the last share one report."""

import io
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pandas as pd
import pytest
from PIL import Image

from stancelab import compare, report, train
from stancelab.commands.ablate import save_ablation
from stancelab.runs.systems import GridTrial
from tests import tiny
from tests.reporting.chromium import CHROMIUM_PATH, open_browser_page
from tests.reporting.saved_runs import create_provenance, save_cot_run, save_trained_run

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not on the PATH")

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- $x^{ {{ 7*7 }} &a=b#"
TEXTS = {9: MARKUP, 10: "=1+1 Art", 11: "a party, an article", 21: "我支持电车。", 22: "نعم للترام", 23: "long " * 5000}
FIRST, SECOND = "text+rationale [rationale=vllm:first]", "text+rationale [rationale=vllm:second]"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A report of two rationale sources, written after the project's directory has moved."""
    root = tmp_path_factory.mktemp("study")
    (root / "before/images").mkdir(parents=True)
    table = tiny.create_table(240, targets=["trams", "电车"]).replace({"label": {"neutral": "中立"}})
    table.loc[list(TEXTS), "text"] = list(TEXTS.values())
    table.loc[[9, 10], "image"] = ["images/large.png", "images/deleted.png"]
    with chdir(root / "before"):
        Image.new("RGB", (1600, 1200), "teal").save("images/large.png")
        Image.new("RGB", (40, 30)).save("images/deleted.png")
        table.to_csv("posts.csv", index=False)
        trials = [
            GridTrial(settings={"lr": lr}, fold_name="", dev_macro_f1=lr, is_selected=lr > 0.3) for lr in (0.2, 0.4)
        ]
        plain = save_trained_run("posts.csv", "text", 0.5, seeds=(1, 2, 3), grid_trials=trials)
        save_trained_run("posts.csv", "text (10% of train)", 0.4, train_row_count=12)
        for llm, accuracy in ("first", 0.95), ("second", 0.7):
            table.assign(rationale=f"{llm} thinks about " + table["id"]).to_csv("posts.csv", index=False)
            run = save_trained_run("posts.csv", "text+rationale", accuracy, source=create_provenance(f"vllm:{llm}"))
            save_ablation("text", "cot", {"with CoT": run, "without CoT": plain}, "macro_f1", "runs")
        save_cot_run("posts.csv", MARKUP, ["favor", "against", None] * 20, reply=MARKUP)
        Path("images/deleted.png").unlink()
    shutil.move(root / "before", root / "after")
    runs = root / "after/runs"
    (leaderboard,) = compare(runs).boards
    return SimpleNamespace(url=report(runs, out=root / "report.html").out.as_uri(), runs=leaderboard.runs_by_name)


@pytest.fixture(scope="module")
def shared_page():
    with open_browser_page() as page:
        yield page


@pytest.fixture
def page(shared_page, study):
    """The report, newly loaded. Any console message or error fails the test."""
    messages = []

    def record_message(message):
        messages.append(str(message))

    for event in "pageerror", "console":
        shared_page.on(event, record_message)
    shared_page.set_viewport_size({"width": 1100, "height": 700})
    shared_page.emulate_media(color_scheme="light")
    shared_page.goto(study.url)
    yield shared_page
    for event in "pageerror", "console":
        shared_page.remove_listener(event, record_message)
    assert not messages


def open_posts(page, **parameters):
    page.goto(f"{page.url.partition('#')[0]}#posts-0?{urlencode(parameters)}")


def get_status(page):
    return page.locator("[role=status]").inner_text()


def list_post_ids(page):
    return page.locator(".post .texts > .note a").all_inner_texts()


def download_rows(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    return pd.read_csv(download.value.path(), encoding="utf-8-sig", keep_default_na=False)


def test_filter_for_one_wrong_and_one_right_system_downloads_those_rows(page, study):
    first, second = study.runs[FIRST], study.runs[SECOND]
    is_selected = (first.predicted[0] == first.gold) & (second.predicted[0] != second.gold)
    page.select_option("[name=wrong]", SECOND)
    page.select_option("[name=right]", FIRST)
    assert download_rows(page)["id"].tolist() == first.rows["id"][is_selected].tolist() != []
    page.select_option("[name=target]", "电车")
    assert list_post_ids(page) == first.rows["id"][is_selected & (first.rows["target"] == "电车")].tolist() != []


def test_each_count_of_a_confusion_matrix_links_to_that_many_posts(page):
    for title in MARKUP, "text, ensemble of 3 seeds":
        links = page.get_by_role("region", name=title, exact=True).get_by_role("link").all()
        assert len(links) > 3
        for link in links:
            link.dispatch_event("click")
            assert get_status(page).endswith(f" of {link.inner_text().removesuffix(' wrong')}")


def test_back_forward_and_reload_restore_the_form_and_the_list(page):
    def get_view():
        controls = page.evaluate("Object.fromEntries(new FormData(document.forms[0]))")
        return controls, get_status(page), list_post_ids(page)

    views = [get_view()]
    for act in (
        lambda: page.select_option("[name=wrong]", "text (10% of train)"),
        lambda: page.locator("[rel=next]").last.click(),
        lambda: page.locator("[name=query]").press_sequentially("p1*"),
        lambda: page.locator(".post .texts a").first.click(),
    ):
        act()
        views.append(get_view())
    assert len(set(map(str, views))) == 5
    for view in reversed(views[:-1]):
        page.go_back()
        assert get_view() == view
    for view in views[1:3]:
        page.go_forward()
        page.reload()
        assert get_view() == view


def test_address_of_a_post_shows_its_text_its_rationales_and_their_llms(page):
    open_posts(page, post="p9", wrong="a system that was renamed")
    page.reload()
    assert page.locator(".post .text").inner_text() == MARKUP
    assert 0 < page.locator(".post").bounding_box()["y"] < 400
    text = " ".join(page.locator(".post").inner_text().split())
    for llm, name in ("first", FIRST), ("second", SECOND):
        assert f"(written by vllm:{llm} with the prompt why.txt; read by {name}) {llm} thinks about p9" in text
    assert f"(written by vllm:m) {MARKUP}" in text
    assert "text, ensemble of 3 seeds" in text and "of 3 seeds right" in text
    assert page.title() == "Stance detection report"


def test_image_of_a_moved_project_enlarges_by_keyboard_and_has_an_address(page):
    open_posts(page, post="p9")
    page.locator(".enlarge").press("Enter")
    page.reload()
    assert page.locator("dialog img").bounding_box()["width"] == 1280
    page.keyboard.press("Escape")
    page.wait_for_url("**#posts-0?post=p9")
    assert page.locator("dialog").is_hidden()
    page.go_back()
    assert page.locator("dialog").is_visible()


@pytest.mark.parametrize(
    ("query", "expected_marks"),
    [
        ("art", ["Art"]),
        ("art*", ["Art", "art"]),
        ('"an  article" party', ["an article", "party"]),
        ("支持", ["支持"]),
        ("(", []),
    ],
)
def test_search_matches_whole_words_and_marks_them(page, query, expected_marks):
    page.fill("[name=query]", query)
    assert sorted(page.locator("mark").all_inner_texts()) == expected_marks


def test_omissions_are_stated_and_downloaded_formulas_stay_text(page):
    open_posts(page, post="p23")
    assert page.locator(".post .text").inner_text().endswith("more characters are not in this report]")
    open_posts(page, post="p22")
    assert page.locator(".post .text").evaluate("element => getComputedStyle(element).direction") == "rtl"
    open_posts(page, post="p10")
    assert "could not be found" in page.locator(".post").inner_text()
    assert download_rows(page)["text"].tolist() == ["'=1+1 Art"]


def test_ablations_have_distinct_headings_and_link_to_their_posts(page):
    headings = sorted(page.locator(".ablation h3").all_inner_texts())
    assert [heading.partition(" (")[0] for heading in headings] == [
        f'Ablation of {name}: "with CoT" against "without CoT"' for name in (FIRST, SECOND)
    ]
    page.locator(".ablation", has_text=FIRST).get_by_role("link", name="only the first").click()
    assert [page.input_value(f"[name={name}]") for name in ("right", "wrong")] == [FIRST, "text"]


def test_every_table_and_figure_is_explained(page):
    assert page.locator("#learning-curve-0 img").count() == 1
    assert page.locator("figure").count() == page.locator("figure figcaption").count() >= 5
    assert page.locator(".scroll > table:not(.confusion)").count() == page.locator(".scroll + .note").count() >= 9
    page.get_by_text("Grid search of text", exact=True).click()
    page.wait_for_url("**#details-0-*")
    page.reload()
    assert page.locator("details[open] tbody").inner_text().split() == ["0.2", "0.200", "0.4", "0.400", "yes"]
    assert "12,000" in page.locator("#systems-0").inner_text()


def test_page_fits_a_phone_and_has_a_dark_theme(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    open_posts(page, query="p9")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("[...document.querySelectorAll('.plot')].every((plot) => plot.width >= plot.naturalWidth > 0)")
    darkest, brightest = Image.open(io.BytesIO(page.locator(".plot").first.screenshot())).convert("L").getextrema()
    assert darkest < 40 and brightest > 180


def test_trained_models_show_attention_gates_and_embeddings(page, posts_file, tiny_settings):
    table = tiny.create_table(48, targets=["trams", "cars"]).assign(image="images/0.png")
    train(table, "tmpt", use="rationale", settings=tiny_settings | {"epochs": 1})
    train(table, "dime", protocol="per-target", settings=tiny_settings | {"epochs": 1})
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(report(out="report.html", explain="p9").out.absolute().as_uri())
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.locator("#tsne-0 img[alt*='only the model for'][alt*='1 of 2']").count() == 1
    page.select_option("[name=show]", "with attention weights")
    text = " ".join(page.locator(".post").inner_text().split())
    assert "gates: textual" in text
    assert "stance" in page.locator(".field", has_text="Attention of").inner_text()
    assert page.locator(".post canvas").bounding_box() == page.locator(".patches img").bounding_box()
