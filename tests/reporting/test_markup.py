from stancelab.reporting.markup import format_markdown
from stancelab.reporting.tables import Table

TABLE = Table("Scores", ["System", "F_avg"], [["a & b\n[x|y]", "0.5 ±0.1"]], note="95% intervals.")


def test_markdown_escapes_cells_and_aligns_numbers():
    assert format_markdown([TABLE]).splitlines() == [
        "**Scores**",
        "",
        r"| System | F\_avg |",
        "| --- | ---: |",
        r"| a \& b \[x\|y\] | 0.5 ±0.1 |",
        "",
        "95% intervals.",
    ]
