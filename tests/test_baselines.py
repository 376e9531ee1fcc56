"""Other libraries' scores as spreadsheets save them, and the names and tables of a paper."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from etils import epath

from stoix_like.core.errors import UsageError
from stoix_like.report import figures, results, spreadsheet
from tests.support import tool_command
from tests.test_report import RISING, made_up

HEAD = "method,env,seed,score\n"
SAVED = [
    HEAD + "DQN,a,0,1234.5\nDQN,a,1,-2",
    "\ufeffMethod;ENV;Seed;Score\r\nDQN;a;0;1234,5\r\nDQN;a;1;-2\r\n",
    "Table 2, final scores;;;\n;;;\nmethod;env;seed;score\n\nDQN;a;0;1.234,5\n;;;\nDQN;a;1;-2,00\n",
    'sep=,\n,score, seed ,method,env,source,,\n0,"1,234.5",0.0,DQN,a,"a, b"\n1,\u22122,1,DQN, a\n',
    "method\tenv\tseed\tscore\rDQN\ta\t0\t1\u202f234,5\rDQN\ta\t1\t-2E+00\r",
    HEAD + 'DQN,a,0,"1234,5"\nDQN,a,1,"-2,000"',
    "method;env;seed;score\nDQN;a;0;1'234.5\nDQN;a;1;-2.000",
]
UNCLEAR = [
    (HEAD + 'DQN,a,0,"1,234"', "row 2: the score 1,234 could be 1.234 or 1234"),
    ("method;env;seed;score\nDQN;a;0;1,5\nDQN;a;1;1.234", "row 3: the score 1.234 could be"),
    ("method;env;seed;score\nDQN;a;0;1,5\n\nDQN;a;1;2.5", "row 4: the score 2.5 has another"),
    (HEAD + "DQN,a,0,12,5", "row 2: it has more cells"),
    (HEAD + "DQN,a,0,12 ± 3", "row 2: the score '12 ± 3' is not a number"),
    (HEAD + "DQN,a,0,nan", "row 2: the score 'nan' is not a number"),
    (HEAD + "DQN,a,0,1e999", "row 2: the score 1e999 is beyond"),
    (HEAD + "DQN,a,0.5,1", "row 2: the seed 0.5 is not a whole number"),
    (HEAD + "DQN,a,0,1\n,a,1,1", "row 3: it has no method"),
    (HEAD + "D\x1bQN,a,0,1", "row 2: the method, 'D\\x1bQN', has a control character"),
    (HEAD + "DQN,a,0,1\ndqn,gymnax/A,0,2", "row 3: seed 0 of DQN on gymnax/A already has"),
    (HEAD + "mpo,a,0,1", "row 2: mpo is also a column"),
    (HEAD + "DQN,b,0,1", "row 2: the env b could be brax/B or gymnax/B"),
    (HEAD + "DQN,pong,0,1", "no score on any of these tasks"),
    ("Title\nmethod,env,seed,return\nDQN,a,0,1", "row 2: the header lacks score"),
    ("method,env,seed,score,Score\nDQN,a,0,1,2", "row 1: the header has score twice"),
    ('method,env,seed,score,note\nDQN,a,0,1,"open\nDQN,a,1,2,', "row 2: unexpected end of data"),
    ("method;env;seed;score;step\nDQN;a;0;1;100,000", "row 2: the comma in the step 100,000"),
    (HEAD, "there are no scores"),
    ("", "the header lacks method"),
    ((HEAD + "Café,a,0,1").encode("cp1252"), "row 2: it is not UTF-8"),
]
AWKWARD = [
    "_50% of $x^2$ & #1",
    "=SUM(A1)",
    "<b>\\input{x}~|</b>",
    '*[ε≤0.1] "naïve"--Λ',
    "模型 Ж 🙂",
]


def written(content):
    Path("theirs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return epath.Path("theirs.csv")


@pytest.fixture
def report(monkeypatch, capsys):
    """Gives the result and the figures, which are laid out but not saved."""

    def run(*words):
        drawn = []
        monkeypatch.setattr(figures, "draw", lambda analysis: drawn.append(analysis) or {})
        assert tool_command("report", "runs", "json=true", *words) == 0
        return json.loads(capsys.readouterr().out), drawn[0]

    return run


def scores_csv(folder="report"):
    with open(f"{folder}/scores.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("text", SAVED, ids=range(len(SAVED)))
def test_a_file_is_read_as_spreadsheets_save_it(text):
    rows = [row[1:] for row in spreadsheet.read(written(text)).rows]
    assert rows == [("DQN", "a", 0, None, 1234.5), ("DQN", "a", 1, None, -2)]


@pytest.mark.parametrize(
    ("delimiter", "step"), [(",", '"100,000"'), (";", "100.000"), (";", "1E5")]
)
def test_a_step_may_have_separators(delimiter, step):
    text = f"method|env|seed|score|step\nDQN|a|0|7|{step}".replace("|", delimiter)
    assert spreadsheet.read(written(text)).rows[0].step == 100_000


@pytest.mark.parametrize(("text", "cause"), UNCLEAR, ids=range(len(UNCLEAR)))
def test_what_is_unclear_is_refused_with_its_row(text, cause, capsys):
    for number, env in enumerate(["gymnax/A", "gymnax/B", "brax/B"]):
        made_up(f"runs/{number}", [1], env=env)
    assert tool_command("report", "runs", f"baselines={written(text)}") == 2
    assert cause in capsys.readouterr().err
    assert not Path("report").exists()


def test_a_file_has_limits(monkeypatch):
    with pytest.raises(UsageError, match="larger than 16 MiB"):
        spreadsheet.read(written(HEAD + "\n" * spreadsheet.MAX_BYTES))
    monkeypatch.setattr(spreadsheet, "MAX_ROWS", 2)
    with pytest.raises(UsageError, match="row 4: a file has at most 2 rows"):
        spreadsheet.read(written(HEAD + "DQN,a,0,1\n" * 3))


def test_baselines_are_in_the_tables_curves_and_statistics(report):
    for seed in range(2):
        made_up(f"runs/{seed}", [0, 40], seed)
    written(
        "method,env,seed,step,score\nDQN,The first,0,900,100\nDQN,gymnax/a,0,100,0\n"
        "DQN,A,1,100,20\nDQN,A,1,900,60\nHuman,A,0,,20\nDQN,pong,0,1,1"
    )
    Path("names.yaml").write_text("gymnax/a: The first\nmpo: Ours")
    result, analysis = report("baselines=theirs.csv", "names=names.yaml")
    iqms = {name: x["iqm"] for name, x in result["aggregates"].items()}
    assert list(iqms.items()) == [("Ours", 0.4), ("DQN", 0.8), ("Human", 0.2)]
    assert result["counts"] == {"finished": 2, "imported": 3}
    assert "left out: pong" in result["notes"][0]
    assert "900 against 200 on The first" in result["notes"][1]
    assert list(analysis.improvements) == [("DQN", "Ours"), ("Ours", "Human")]
    rows = [(x["system"], x["step"], x["score"], x["evaluation"]) for x in scores_csv()[3:]]
    assert rows == [("DQN", "900", "60", "imported"), ("Human", "", "20", "imported")]
    assert {(x["env"], x["env_name"]) for x in scores_csv()} == {("gymnax/A", "The first")}
    assert re.search(r"The first & 40.0 .* & \\textbf{80.0}", Path("report/table.tex").read_text())
    assert "Imported from theirs.csv: DQN, Human" in Path("report/report.html").read_text()
    (axes,) = figures._curves(analysis, "step", "steps").axes
    assert axes.get_title() == "The first"
    assert [list(line.get_ydata()) for line in axes.lines] == [[0, 40], [10, 80], [20, 20]]


def awkward_report(report):
    for rate in (0.1, 0.2):
        made_up(f"runs/{rate}", RISING, learning_rate=rate)
    with open("theirs.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([HEAD.strip().split(","), *([x, "a", 0, -5] for x in AWKWARD)])
    Path("names.yaml").write_text("gymnax/a: '[A] & $B_1$'")
    return report("baselines=theirs.csv", "names=names.yaml")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text(report):
    _, analysis = awkward_report(report)
    assert [x["system"] for x in scores_csv()[2:4]] == [AWKWARD[0], "'=SUM(A1)"]
    assert "&lt;b&gt;\\input{x}~|&lt;/b&gt;" in Path("report/report.html").read_text()
    table = Path("report/table.tex").read_text()
    assert r"\_50\% of \$x\textasciicircum{}2\$ \& \#1" in table
    assert r"\input" not in table
    with figures.matplotlib.rc_context(figures.STYLE):
        figure = figures._curves(analysis, "step", "steps")
        (legend,) = figure.legends
        assert legend.get_window_extent().width < figure.bbox.width
    labels = [(x.get_text(), x.get_parse_math()) for x in legend.get_texts()]
    assert labels == [(name, False) for name in ["mpo", *AWKWARD, figures.RIVALS]]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["pdflatex", "lualatex", "xelatex"])
def test_the_table_compiles(report, engine):
    if not shutil.which(engine):
        pytest.skip(f"{engine} is not installed")
    awkward_report(report)
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\noindent\input{report/table.tex}\end{document}"
    )
    command = [engine, "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


def test_every_table_says_where_a_column_is_the_best_of_several(report, capsys):
    for rate in (0.1, 0.2, 0.3):
        made_up(f"runs/{rate}", [0, rate], learning_rate=rate)
    made_up("runs/other", [0, 1], system="vmpo")
    assert [x["best_of"] for x in report()[0]["aggregates"].values()] == [3, 1]
    table, page = (Path("report", name).read_text() for name in ("table.tex", "report.html"))
    assert r"gymnax/A & 0.30$^{\dagger}$ {\scriptsize [0.30, 0.30]} & \textbf{1.00} {" in table
    assert r"$^{\dagger}$The best of 3 settings" in table
    assert "0.30† <small>" in page
    assert "† The best of 3 settings" in page
    assert tool_command("report", "runs") == 0
    assert "mpo 0.30 (0.30 to 0.30), the best of 3 settings\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gymnax/c: C", "unknown task or system"),
        ("gymnax/a: X\ngymnax/b: X", "would both be named 'X'"),
        ("gymnax/a: no", "Put it in quotes"),
    ],
)
def test_a_mistake_in_the_names_is_refused(text, cause, capsys):
    made_up("runs/a", [1])
    made_up("runs/b", [1], env="gymnax/B")
    Path("names.yaml").write_text(text)
    assert tool_command("report", "runs", "names=names.yaml") == 2
    assert cause in capsys.readouterr().err


def test_runs_that_ended_by_their_time_are_scored_at_their_own_last_steps(report):
    for seed, (length, status) in enumerate([(2, "finished"), (4, "finished"), (3, "interrupted")]):
        run = made_up(f"runs/{seed}", RISING[:length], seed, status=status)
        run.write_config(run.read_config() | {"total_steps": 9000, "max_seconds": 2.0})
    found = [(x.status, x.step, x.score) for x in results.collect([epath.Path("runs")])]
    assert found == [("finished", 200, 40), ("finished", 400, 90), ("unfinished", 300, None)]
    (axes,) = figures._curves(report()[1], "step", "steps").axes
    assert list(axes.lines[0].get_ydata()) == [10, 40, 55, 65]
    assert "ended before total_steps, at step 200 to 400" in Path("report/report.html").read_text()
