"""The manual and the examples, against the code."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import repertory
from benchmarks.runs import fresh_return, summary
from repertory.cli import main
from repertory.cli.app import app
from repertory.config import yaml_text
from repertory.config.layers import parse_assignments
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import ALGORITHMS
from repertory.settings import DQN, TD3, Env, Run
from tests.system.support import ROOT, train_inline

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def unknown_settings(text):
    """Those in backticks or after --set. An `algo` key may belong to any algorithm."""
    keys = {name: set(kind.model_fields) for name, kind in SECTIONS.items()}
    keys["algo"] = {key for entry in ALGORITHMS.values() for key in entry.Settings.model_fields}
    named = re.findall(rf"(?:`|--set )({'|'.join(keys)})\.(?!jsonl?\b)(\w+)", text)
    return [f"{section}.{key}" for section, key in named if key not in keys[section]]


def test_a_setting_that_does_not_exist_is_found_in_every_section():
    assert not unknown_settings("`algo.lr`, `algo.dueling`, --set algo.temperature=1, `run.seed`")
    for section in SECTIONS:
        assert unknown_settings(f"`{section}.gama`") == [f"{section}.gama"]
        assert unknown_settings(f"--set {section}.gama=1") == [f"{section}.gama"]


def test_the_config_and_metrics_references_equal_the_code():
    pages = runpy.run_path(ROOT / "scripts/generate_reference.py")["pages"]()
    assert len(pages) == 2
    for path, text in pages.items():
        assert path.read_text() == text, "run `make generate`"


def test_every_key_of_the_summary_and_every_public_name_is_documented(tmp_path):
    train_inline(tmp_path)
    metrics, policies = ((ROOT / f"docs/{name}.md").read_text() for name in ("metrics", "policies"))
    assert not [key for key in summary(tmp_path) if f"`{key}`" not in metrics]
    assert not [name for name in repertory.__all__ if f"`{name}" not in policies]
    assert all(getattr(repertory, name) for name in repertory.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_settings_and_commands_in_the_manual_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert not unknown_settings(text)
    for block in blocks(page, "yaml"):
        repertory.load_config(yaml_text.parse(block, page.name))
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("repertory "):
            _, name, *arguments = shlex.split(line, comments=True)
            parsed = commands[name].make_context(name, arguments).params
            if name == "train":
                repertory.load_config(
                    "pendulum-sac", **parse_assignments(parsed["assignments"] or ())
                )


def test_typed_sections_equal_mappings():
    typed = repertory.Config(env=Env(id="A"), algo=TD3(lr=0.5), run=Run(seed=3))
    assert typed == repertory.Config(
        env={"id": "A"}, algo={"name": "td3", "lr": 0.5}, run={"seed": 3}
    )
    assert repertory.Config(env="A", algo=DQN(name="rainbow", atoms=11)).algo.dueling


@pytest.mark.ray
@pytest.mark.slow
def test_the_readmes_commands_work_from_a_wheel_in_an_empty_directory(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True, timeout=120)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", site, wheel], check=True, timeout=120)
    work.mkdir()
    (script,) = [block for block in blocks(PAGES[0], "sh") if "repertory export" in block]
    script += "python -c 'import repertory; print(repertory.__file__)'"
    path = f"{site}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PYTHONPATH": str(site), "PATH": path}
    output = subprocess.check_output(
        ["bash", "-ec", script], cwd=work, env=env, text=True, timeout=280
    )
    assert str(site) in output.splitlines()[-1]
    assert {file.suffix for file in work.glob("*.*")} == {".mp4", ".png", ".onnx"}
    assert fresh_return(work / "runs/pendulum", 500) > -200


def run_example(name, folder):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.check_output(command, cwd=folder, text=True, timeout=280)


@pytest.mark.slow
def test_the_docking_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "docking.yaml", "--inline"])
    assert "the evaluation return reached" in capsys.readouterr().out


@pytest.mark.slow
def test_the_api_example_stops_plots_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/python_api.py"), run_name="__main__")
    assert "stopped, with a best evaluation" in capsys.readouterr().out
    assert {"returns.png", "policy.onnx"} < {path.name for path in tmp_path.glob("runs/*/*")}


@pytest.mark.ray
@pytest.mark.slow
def test_the_sweep_finds_the_better_learning_rate(tmp_path):
    assert "best: {'lr': 0.003}" in run_example("tune_sweep.py", tmp_path)
