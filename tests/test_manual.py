"""The manual and the public surface are what the code offers."""

import inspect
import re
import shlex
from importlib import resources
from pathlib import Path

import jax
import pytest

import stoix_like
from docs import make_api, make_reference
from stoix_like.config import catalogue
from tests import surface
from tests.support import ROOT, command, copy_of, info, tool_command

README = (ROOT / "README.md").read_text()
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_public_surface_is_as_pinned():
    pinned, offered = set(surface.FILE.read_text().splitlines()), set(surface.surface())
    assert not pinned - offered, "These promises are broken."
    assert not offered - pinned, "To promise these for good, run: python -m tests.surface"


def test_the_public_names_are_documented_and_typed():
    manual = (ROOT / "docs/python.md").read_text()
    members = (name for names in surface.MEMBERS.values() for name in names.split())
    for name in [*stoix_like.__all__, *(x for x in members if not x.startswith("__"))]:
        assert re.search(rf"`(\w+\.)?{name}\b", manual), name
    assert (resources.files("stoix_like") / "py.typed").is_file()


@pytest.mark.parametrize("maker", [make_reference, make_api], ids=lambda maker: maker.PAGE.name)
def test_the_reference_is_current(maker):
    assert maker.PAGE.read_text() == maker.page(), "Run: make reference"


def test_the_python_reference_has_every_public_name_with_its_docstring():
    page = make_api.PAGE.read_text()
    entries = dict(re.findall(r"^#+ `([\w.]+)`\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL))
    members = [f"{name}.{x}" for name, own in surface.MEMBERS.items() for x in own.split()]
    for name in [*stoix_like.__all__, *members]:
        owner, _, member = name.partition(".")
        thing = getattr(stoix_like, owner, None) or getattr(surface, owner)
        if name != "__version__":
            docstring = inspect.cleandoc((getattr(thing, member) if member else thing).__doc__)
            assert docstring.splitlines()[0] in entries[name].replace("\\", ""), name
    assert "__version__" in entries
    promised, blocks = page.split("## Building blocks")
    for name in ("e_step", "n_step", "OffPolicy.prepare_batch", "smc_policy"):
        assert (f"# `{name}`" in promised, f"# `{name}`" in blocks) == (False, True)


def test_the_readme_lists_every_page():
    assert [x.name for x in ROOT.glob("docs/*.md") if f"](docs/{x.name})" not in README] == []


@pytest.mark.parametrize("name", catalogue.SYSTEMS)
def test_help_lists_the_keys_of_the_reference(name, capsys):
    assert command(name, "--help") == 0
    listed = re.findall(r"^  ([\w.]+)=", capsys.readouterr().out, re.MULTILINE)
    assert {"seed", "system.gamma", "cluster.timeout"} < set(listed)
    reference = make_reference.PAGE.read_text()
    assert [key for key in listed if f"| `{key}` |" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def readme_commands():
    blocks = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL))
    return [shlex.split(line, comments=True) for line in blocks.splitlines()]


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_readmes_commands_run_at_a_small_size(everything, capsys, monkeypatch):
    """Unless `everything` runs, only the run that later commands need is trained."""
    if not everything:  # One device is quicker to compile for, and is what most readers have.
        devices = jax.devices()[:1]
        monkeypatch.setattr(jax, "devices", lambda *_: devices)
    small, ran = ["total_steps=1", "eval.episodes=2", "eval.max_steps=10"], []
    for words in readme_commands():
        match words:
            case ["python", "-m", module, *keys]:
                planned = not everything and "run_dir=runs/mine" not in keys
                more = ["--cfg", "job"] if planned else small
                status = command(module.removeprefix("systems."), *keys, *more)
            case ["stoix-like", "sweep", *keys]:
                more = ["seeds=[0]", *(f"overrides.{key}" for key in small)]
                status = tool_command("sweep", *keys, *more, f"dry_run={not everything}")
            case ["stoix-like", *keys]:
                status = tool_command(*keys)
            case ["make", target]:  # They install from the network, and CI runs one.
                status = 0 if f"\n{target}:" in (ROOT / "Makefile").read_text() else 2
            case _:
                status = 0 if words == ["source", ".venv/bin/activate"] else 2
        assert status == 0, (words, capsys.readouterr().err)
        ran.append(words[0])
    assert ran.count("python") >= 4
    assert ran.count("stoix-like") >= 3
    assert info("runs/mine")["status"] == "finished"
    assert Path("mine.gif").exists()
    assert Path("runs/classic/report/report.html").exists() == everything


@pytest.mark.slow
def test_the_readmes_python_runs_at_a_small_size(monkeypatch):
    (source,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    train, names = stoix_like.train, {}
    monkeypatch.setattr(stoix_like, "train", lambda *a, **k: train(*a, **k, total_steps=1), False)
    exec(source, names)
    assert abs(names["action"][0]) <= 2


def test_the_manuals_plain_orbax_reads_a_checkpoint_without_a_warning(caplog):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)
    copy_of("mpo", "runs/mine")
    exec(source, names := {})
    assert names["state"]["params"]["dual_params"]["log_temperature"].shape == (1,)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
