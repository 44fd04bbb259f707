import shutil
import subprocess
from pathlib import Path

import pytest

from stancelab import compare
from stancelab.reporting.latex import format_latex
from stancelab.reporting.tables import Table
from tests import tiny
from tests.reporting.saved_runs import create_provenance, save_trained_run

AWKWARD_NAMES = [
    r"[a] 50% & $x_1^2$ #{ ~\input{absent} \end{table}",
    '*"quoted" <b>|--` \x1b',
    "Señor Łoś, ą ð « Ω 电车 😀 ×²",  # noqa: RUF001
    "zero-shot vllm:Qwen/Qwen2.5-VL-7B-Instruct (cot, 5 samples, text only)",
]
DOCUMENT = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs}
\setlength{\textwidth}{16cm}
\begin{document}
Text. \input{tables}
\end{document}
"""


def test_latex_escapes_cells_and_aligns_numbers():
    table = Table("Scores", ["System", "F_avg"], [["a & b\n[x|y]", "0.5 ±0.1"]], note="95% intervals.")
    lines = format_latex([table]).splitlines()
    assert r"\begin{tabular}{lr}" in lines
    assert r"a \& b {[}x$|$y{]} & 0.5 $\pm$0.1 \\" in lines
    assert r"\caption{Scores. 95\% intervals.}" in lines


def test_first_table_has_the_shape_of_the_papers():
    table = tiny.create_table(targets=["trams", "cars"])
    save_trained_run(table, "cot", 1, seeds=(1, 2), source=create_provenance("vllm:m"))
    save_trained_run(table, "plain", 0.4)
    source = compare(metric="f_avg", baseline="plain").format_document("latex").partition(r"\end{table")[0]
    rows = [line.removesuffix(r" \\").split(" & ") for line in source.splitlines() if line.endswith(r"\\")]
    assert rows[0] == ["System", "cars", "trams", "Mean", "Pooled"]
    assert [len(row) for row in rows[1:]] == [1, 5, 5, 1, 5, 1, 5]
    best = r"\textbf{1.000} $\pm$0.000"
    assert rows[-1] == ["cot", best, best, r"$^\dagger$ " + best, best]
    assert source.count(r"\textbf") == 4
    assert r"\caption{F\_avg by target" in source and r"$^\dagger$ higher than plain" in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_tables_with_awkward_names_compile_and_fit_the_page():
    table = tiny.create_table(
        targets=["R&D_1 #2", "电车", "Climate Change is a Real Concern", "Atheism", "cars", "trams"]
    )
    for index, name in enumerate(AWKWARD_NAMES):
        save_trained_run(table, name, 1 - index / 5, seeds=(1, 2), source=create_provenance(name))
    Path("tables.tex").write_text(compare().format_document("latex", details=True), encoding="utf-8")
    Path("paper.tex").write_text(DOCUMENT)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
