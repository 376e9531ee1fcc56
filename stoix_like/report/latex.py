"""Formats table.tex, which compiles with booktabs alone whatever the names in it are."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from stoix_like.report.analysis import Analysis
from stoix_like.report.tables import TEX_COMMENT, Cell, Rows, remarks

MAX_WIDTH = 68  # Characters that fit across a page. A wider table has its intervals on new lines.
MAX_LABEL = 20  # Characters of a task's name on one line of such a table.
_NARROW = r"{\sbox0{\small\setlength{\tabcolsep}{4pt}%"
_FITTED = (  # If it is still too wide it is scaled down, in a document that has graphicx.
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\resizebox{\linewidth}{!}{\usebox0}"
    r"\else\usebox0\fi\else\usebox0\fi}"
)
_ESCAPES = {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"{{{x}}}" for x in "[*"}
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_ESCAPES |= {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}", "\u2019": "'", "\u2018": "`"}
_ESCAPES |= {"\u2013": r"\textendash{}", "\u2014": r"\textemdash{}", "\u2212": "$-$", "ß": r"\ss{}"}
_ESCAPES |= {"\u201c": "``", "\u201d": "''", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "²": "$^2$"}
_MATH = {"\u00d7": "times", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq"}
_MATH |= {"→": "to", "∞": "infty", "·": "cdot", "µ": "mu", "†": "dagger", "‡": "ddagger"}
_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho"
_GREEK += " varsigma sigma tau upsilon phi chi psi omega"
_MATH |= {chr(0x3B1 + i): name for i, name in enumerate(_GREEK.split()) if name != "-"}
_MATH |= {x: _MATH[x.lower()].title() for x in "ΓΔΘΛΞΠΣΦΨΩ"} | {"ϵ": "epsilon"}
_ESCAPES |= {x: f"$\\{name}$" for x, name in _MATH.items()}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0308\u030a\u030c\u0327", "`'^~=\"rvc", strict=True)
)


def text(words: str) -> str:
    """Words as LaTeX that prints them, and does nothing else."""
    return re.sub("-(?=-)", "-{}", "".join(map(_character, " ".join(words.split()))))


def table(analysis: Analysis, rows: Rows, notes: Sequence[str] = ()) -> str:
    """The content of table.tex, from `tables.final_returns`. The `notes` become comments."""
    systems, columns = analysis.systems, list(zip(*rows.values(), strict=True))
    widths = [max(len(x.value) + 0.75 * len(_small(x)) for x in column) for column in columns]
    needed = sum(max(x, len(name)) + 3 for x, name in zip(widths, systems, strict=True))
    stacked = needed + max(map(len, rows), default=0) > MAX_WIDTH
    body = [_row(name, row, stacked) for name, row in rows.items()]
    if analysis.scores:
        body.insert(-1, r"\midrule")
    head = " & ".join(["Task", *(_heading(x) if stacked else text(x) for x in systems)]) + r" \\"
    foot = (
        rf"\multicolumn{{{len(systems) + 1}}}{{l}}{{\scriptsize {_mark(mark)}{text(remark)}}} \\"
        for mark, remark in remarks(analysis, rows)
    )
    begin = rf"\begin{{tabular}}{{l{'r' * len(systems)}}}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", *foot, r"\end{tabular}"]
    if stacked:
        lines = [_NARROW, *lines[:-1], lines[-1] + "}%", _FITTED]
    return "\n".join([TEX_COMMENT, *(f"% {text(note)}" for note in notes), *lines, ""])


def _character(x: str) -> str:
    """Beyond what all engines know, XeTeX and LuaTeX get the character, and pdfTeX its number."""
    if x in _ESCAPES or (x.isascii() and x.isprintable()):
        return _ESCAPES.get(x, x)
    letter, *accents = list(unicodedata.normalize("NFD", x))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    number = f"{{[U+{ord(x):04X}]}}"
    known = rf"\ifdefined\Umathchar\iffontchar\font{ord(x)} {x}\else{number}\fi\else{number}\fi"
    return f"{{{known}}}" if x.isprintable() else number


def _heading(name: str) -> str:
    """A long name is set in a box that is as wide as its longest word, or as an interval."""
    letters = max(10, *map(len, name.split()))
    if len(name) <= letters + 2:
        return text(name)
    return rf"\parbox[b]{{{0.5 * letters:.1f}em}}{{\raggedleft {text(name)}\strut}}"


def _row(name: str, cells: Sequence[Cell], stacked: bool) -> str:
    values, below = list(map(_value, cells)), list(_in_small_type(cells))
    if stacked:
        label, rest = text(name), ""
        if len(name) > MAX_LABEL and " " in name:  # Its second line is beside the intervals.
            middle = min(re.finditer(" ", name), key=lambda x: abs(x.start() - len(name) / 2))
            label, rest = text(name[: middle.start()]), text(name[middle.end() :])
        return " & ".join([label, *values]) + " \\\\[-2pt]\n" + " & ".join([rest, *below]) + r" \\"
    beside = (f"{value} {small}".strip() for value, small in zip(values, below, strict=True))
    return " & ".join([text(name), *beside]) + r" \\"


def _value(x: Cell) -> str:
    value = x.value.replace("-", "$-$")
    return (rf"\textbf{{{value}}}" if x.best else value) + _mark(x.marks)


def _small(x: Cell) -> str:
    return f"{x.interval} {x.seeds}".strip()


def _in_small_type(cells: Sequence[Cell]) -> Iterator[str]:
    for small in map(_small, cells):
        yield small and rf"{{\scriptsize {small.replace('-', '$-$')}}}"


def _mark(marks: str) -> str:
    return marks and "$^{" + "".join(f"\\{_MATH[x]}" for x in marks) + "}$"
