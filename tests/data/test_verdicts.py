import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import Codebook, load
from stancelab.data.sentences import is_refusal
from stancelab.data.verdicts import VerdictParser, get_choices


def create_codebook(*names):
    return Codebook(labels=dict.fromkeys(names, "defined"))


def create_parser(*names):
    return VerdictParser(create_codebook(*names))


PARSER = create_parser("support", "oppose", "neutral")
FAVOR_PARSER = create_parser("favor", "against", "neutral")
PROMPT = """Post: I support the plan fully.
- oppose: is against the target
Finish with "Stance: <label>", choosing from support, oppose, neutral."""
RECORDED_REPLIES = Path(__file__).with_name("faults").joinpath("verdicts.jsonl").read_text(encoding="utf-8")


@pytest.mark.parametrize("case", [json.loads(line) for line in RECORDED_REPLIES.splitlines()], ids=range(1, 42))
def test_recorded_reply_gets_its_stated_label_and_no_other(case):
    label = create_parser(*case["labels"]).parse(case["reply"])
    assert label == case["expected"] or (label is None and not case["stated"])


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Favor.", "favor"),
        ("**Stance:** _Against_", "against"),
        ("### Final answer\n\n**Neutral**", "neutral"),
        ("Stance:\nagainst", "against"),
        ("It praises the ride. Stance: Favour\n", "favor"),
        ("1. Text: praise\n2. Image: a tram\n3. Stance: favor", "favor"),
        ("- **Stance** \u2013 against, since it mocks them", "against"),
        ("Stance: favor. On reflection, no. Stance: against", "against"),
        ("Stance: neutral\nSome would say that it is in favor of the plan.", "neutral"),
        ("Stance: against\nConclusion: the author would favor buses.", "against"),
        ("Stance toward cars: against\nFinal stance: favor", "favor"),
        ("Stance: The post is against the plan.", "against"),
        ("Stance: Favor (against the ban)", "favor"),
        ("It likes line 4. Stance: favor.", "favor"),
        ("It likes the ride Stance: favor", "favor"),
        ("Given the hashtags, it appears that the tweet's author is in favor of the plan.", "favor"),
        ("Label: <against>", "against"),
        ("Stance: Against (not neutral)", "against"),
        ('{"stance": "against"}', "against"),
        ('{"favor": false, "against": true, "neutral": false}', "against"),
        ('```json\n{\n  "Neutral": false,\n  "Favor": true\n}\n```', "favor"),
        ("The author is against trams because they block traffic.", "against"),
        ('```json\n{"reason": "It says. Stance: favor", "Label": "Against"}\n```', "against"),
        ('Here it is:\n{\n  "stance": "against",\n  "reason": "would favor bu', "against"),
        ("It mocks them.\n<answer>against</answer>", "against"),
        ("It mocks them, so $\\boxed{against}$.", "against"),
        ("[against]", "against"),
        ("It never praises the plan, so it is [AGAINST].", "against"),
        ("Against. The author mocks those in favor.", "against"),
        ("Neutral: the post only reports the vote.", "neutral"),
        ("In favor of the tram.", "favor"),
        ("It mocks the plan and would favor buses.\n\nAgainst", "against"),
        ('It mocks the plan. Therefore, "against".', "against"),
        ('The best label is "neutral".', "neutral"),
        ("I would classify this post as against.", "against"),
        ("The author's stance on trams is clearly in favor.", "favor"),
        ("The stance of the post can be classified as neutral.", "neutral"),
        ("The answer is: against", "against"),
        ("The author is in favor of trams", "favor"),
        ("The author is strongly in favour of the campaign against cars.", "favor"),
        ("The author is in favor of trams. She praises the commute.", "favor"),
        ("Although it seems to favor the plan, the post is neutral.", "neutral"),
        ("The post is neutral because it quotes those who are against.", "neutral"),
        ("The post takes a neutral stance.", "neutral"),
        ("I cannot see the image, but the text is against the plan.", "against"),
    ],
)
def test_stated_label_is_read(reply, label):
    assert FAVOR_PARSER.parse(reply) == label


@pytest.mark.parametrize(
    "reply",
    [
        *("", "/", "Yes.", "Stance:", "Some supporters are unfavorable."),
        # Negation
        "Stance: not favor",
        "The author is not in favor of trams.",
        "The author isn\u2019t against trams.",
        "The stance is not [AGAINST].",
        "I do not think the author is against trams.",
        "Nothing shows that the post is against trams.",
        "It is wrong to conclude that the stance is neutral.",
        "The post is far from neutral.",
        # Doubt and alternatives
        "Stance: favor, against or neutral",
        "Stance: favor/against",
        "Stance: favor or maybe neutral",
        "Stance: Unclear. It could be read as favor.",
        "Stance: favor\nStance: unclear",
        "Stance: favor?",
        "The post seems to be neutral on trams at first.",
        "The post is against cars, not trams.",
        "Is it true that the author is against trams?",
        "If it is sincere, the stance is favor.",
        "The stance is favor if the post is sincere.",
        "It is unclear whether the stance is [FAVOR], [AGAINST] or [NEUTRAL].",
        "The post could be classified as neutral.",
        "Favor\nAgainst\nNeutral",
        "Favor: it praises trams.\nAgainst: it mocks them.",
        "Stance toward cars: against\nStance toward trams: favor",
        "The author is against cars and in favor of trams.",
        "The author is against cars. Overall, it favors trams.",
        "The author is in favor of trams. However, this is sarcasm.",
        '{"stance": null, "reason": "The author is against it."}',
        '{"favor": true, "against": true}',
        '{"favor": false, "against": false}',
        '{"favor": "it praises the ride", "against": "it mocks the fare"}',
        '{"favor": false, "against": tr',
        "Favor: false",
        # An object that reverses the stance
        "The author is in favor of banning trams.",
        "The author is in favor of a tram ban.",
        "The author is against the cancellation of the trams.",
        "The post is against those who oppose trams.",
        "The post favors closing the line.",
        "The stance is against the anti-tram campaign.",
        "In favor of scrapping the tram.",
        "The author is against cars and loves trams.",
        # Other people
        "Critics say the author is against trams.",
        "The mayor is in favor of trams.",
        "He says, the author is against it.",
        "The quoted post is against trams.",
        "The stance of the critics is against.",
        "The mayor's stance is against.",
        "According to the reply, the author is against trams.",
        'The post says "Stance: favor".',
        'The post says: "Well, the author is against trams".',
        'It uses the word "against" twice.',
        "Against all odds, the tram opened.",
        # Refusals
        "I can't answer. It is against my guidelines.",
        "This is against the rules.",
        "I won't classify this. The post is against our policy.",
        "As an AI, my stance is neutral.",
        "I must remain neutral.",
        # Truncation
        "The post is against the",
        "The post is against cars. The image shows a",
        "The post shows a tram. At this point the stance is favor, although the",
        "It shows a tram. The author is in favor of pub",
        "The post is a neutral stance, which",
        "<think>The answer is favor.",
        "<think>\nStance: favor",
    ],
)
def test_label_that_is_not_stated_is_not_read(reply):
    assert FAVOR_PARSER.parse(reply) is None


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        (f"{PROMPT}\nOppose", "oppose"),
        (PROMPT, None),
        ("I support the plan fully.", None),
        ("The post opposes the plan.", "oppose"),
        ("The author is opposed to the plan.", "oppose"),
        ("The post is supportive of the plan.", "support"),
        ("The post supports its claim with data.", None),
        ("The stance is supported by the image.", None),
        ("Stance: Against (others support it)", None),
    ],
)
def test_inflections_are_read_and_prompt_echoes_are_not(reply, label):
    assert PARSER.parse(reply, PROMPT) == label


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        *[
            (reply, "3")
            for reply in ("3 (neutral)", "**3**", "Rating: 3/5", "3 out of 5", "[3]", "Stance: 3. It has 2.")
        ],
        *[(reply, None) for reply in ("3 or 4", "3-4", "3.5", "1. It lists 2 costs.", "2 people ride it.", "See [1].")],
        ("The answer is 2 words long.", None),
    ],
)
def test_number_is_read_only_as_an_answer(reply, label):
    assert create_parser(*"12345").parse(reply) == label


def test_a_truncated_reply_needs_an_explicit_verdict():
    assert PARSER.parse("The post opposes the plan.", cut_off=True) is None
    assert PARSER.parse("Stance: oppose. Let me explain th", cut_off=True) == "oppose"


def test_spellings_brackets_and_numbers_are_parsed():
    parser = VerdictParser(Codebook.read("tweet-stance"))
    assert parser.parse("It does not praise her, so [NO] this text is against Hillary.") == "against"
    assert parser.parse("None of the 2 hashtags helps. The author is in favour.") == "favor"
    assert [parser.parse(reply) for reply in ("2", "Answer: 1", "Step 1: think")] == ["favor", "against", None]
    assert parser.parse("It takes no side. [NONE]") == "none"
    assert parser.parse("Therefore, the stance is [NO], against atheism.") == "against"
    assert parser.parse("Answer: none of them is clear") is None


def test_labels_with_a_common_prefix_get_letters():
    codebook = create_codebook("strongly favor", "strongly against", "favor")
    assert get_choices(codebook) == {"A": "strongly favor", "B": "strongly against", "C": "favor"}
    expected = {
        "B": "strongly against",
        "So.\nStance: C.": "favor",
        "Stance: C. It praises them.": "favor",
        "It is strongly favor": "strongly favor",
        "A. strongly favor": "strongly favor",
        "Stance: A (favor)": "favor",
        "A post.": None,
        "Stance: a mix": None,
        "Stance: A or B": None,
    }
    assert {reply: VerdictParser(codebook).parse(reply) for reply in expected} == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("I\u2019m sorry, but I can\u2019t assist with that.", True),
        ("I am unable to classify political content.", True),
        ("I have no opinion on this.", True),
        ("No puedo ayudar con eso.", True),
        ("I cannot see the image. The text praises trams.", False),
        ('The post says "I can\'t wait", which is praise.', False),
    ],
)
def test_refusal_is_recognized(reply, expected):
    assert is_refusal(reply) == expected


FRAGMENTS = ["Stance: ", "A", "B", "negative", "The post is ", "neutral", ". ", "\n", "not ", "[", "]", "{", '"', "<"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.sampled_from(["negative", "neutral", "positive", None]),
)
def test_appended_verdict_is_read_back_even_after_the_letters_shift(reply, label):
    parser = create_parser("negative", "neutral", "positive")
    cell = parser.append_verdict(reply, label)
    assert cell.startswith(reply) and parser.parse(cell) == label
    assert not label or create_parser("mixed", "negative", "neutral", "positive").parse(cell) == label


@given(st.text(max_size=60), st.sampled_from(["support", "oppose", "neutral"]))
def test_a_final_verdict_takes_precedence_and_is_masked(prefix, label):
    reply = f"{prefix} we oppose it\nStance: {label.title()}"
    assert PARSER.parse(reply) == label
    assert PARSER.parse(PARSER.mask(reply)) is None


def test_real_replies_are_read(get_benchmark_directory):
    posts = load(f"tweet-stance:{get_benchmark_directory('tweet-stance-cot')}", split="dev")
    for column in ("rationale", "verdict"):
        assert posts.get_column(column).map(VerdictParser(posts.codebook).parse).notna().mean() > 0.97
