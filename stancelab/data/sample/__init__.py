"""The demo's sample: fictional posts that a language model wrote and labelled, with drawn images.

The column `cue`, which no model reads, says how a post conveys its stance:

- `text`: the text states it, and the image is a decorative scene.
- `image`: the text is uninformative, and a placard shows it.
- `sarcasm`: the text states the opposite, and the image is a decorative scene.

Posts reuse a few images, as memes do. That keeps the demo fast, because an image is encoded once for all its posts.
The test posts have mirrored drawings, so that no image is both trained and tested on.
"""

from pathlib import Path

from stancelab.data.sample.drawing import draw_picture
from stancelab.data.tables import read_table, write_table
from stancelab.utils.files import write_atomically

CODEBOOK_PATH = Path(__file__).with_name("codebook.toml")
TABLE_PATH = Path(__file__).with_name("posts.csv")


def write_sample(directory: Path) -> Path:
    """Write the sample's table and images into `directory`, and return the table's path."""
    table = read_table(TABLE_PATH)
    suffixes = (table["split"] == "test").map({True: "-mirrored.png", False: ".png"})
    table["image"] = "images/" + table["target"].str.replace(" ", "-") + "-" + table["picture"] + suffixes
    for post in table.drop_duplicates("image").itertuples():
        with write_atomically(directory / post.image) as temporary_path:
            draw_picture(post.target, post.picture, is_mirrored=post.split == "test").save(temporary_path)
    table_path = directory / TABLE_PATH.name
    write_table(table.drop(columns="picture"), table_path)
    return table_path
