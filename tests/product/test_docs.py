"""The manual and the examples, against the code.

Each page's code blocks run in order, in a scratch folder that holds only `examples`. A block that
starts with `# NAME.py` or `# NAME.yaml` is saved under that name. One that follows
`<!-- not run: REASON -->` is only parsed.
"""

import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import repertory
from benchmarks.runs import fresh_return, summary
from repertory.cli import main
from repertory.cli.app import app
from repertory.cli.train import given_by
from repertory.config.mistakes import PEERS_NAMES, all_keys
from repertory.config.sections import SECTIONS
from repertory.protos.support import references
from repertory.settings import DQN, TD3, Env, Run
from tests.system.support import ROOT, train_inline

README, FIRST_RUN = ROOT / "README.md", ROOT / "docs/first-run.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


class Block(NamedTuple):
    is_run: bool
    language: str
    text: str


def blocks(page):
    """Benchmarks take hours, so theirs need no marker."""
    found, is_slow = BLOCK.findall(page.read_text()), page.name == "performance.md"
    return [Block(not (marker or is_slow), *rest) for marker, *rest in found]


def commands(block):
    lines = block.text.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def is_runnable(page):
    """The README has a test of its own, through Ray."""
    has_code = any(block.is_run and block.language != "text" for block in blocks(page))
    return has_code and page != README


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(references, "first_folders", [])
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path


def shrunk(sections):
    """The same run, inline, for some hundreds of env steps, and without waiting for kernels."""
    small = {
        "run": {"inline": True, "env_steps": 400},
        "replay": {"warmup_rows": 20},
        "pacing": {"samples_per_insert": 4},
        "eval": {"episodes": 1, "envs": 1},
        "learner": {"graphs": False},
    }
    return sections | {name: sections.get(name, {}) | own for name, own in small.items()}


def run_command(program, name, *arguments, is_shrunk):
    if program != "repertory":
        subprocess.run([program, name, *arguments], check=True, timeout=60)
        return
    added = ["--inline"] if name in ("train", "sweep") else []
    # A limit on env steps would take an offline run live.
    is_shrunk &= "--updates" not in arguments or "--env-steps" in arguments
    for section, own in shrunk({}).items() if added and is_shrunk else ():
        added += [f"--set={section}.{key}={value}" for key, value in own.items()]
    added += ["--seeds=0"] * (name == "sweep")
    with pytest.raises(SystemExit, match=r"^0$"):
        main([name, *arguments, *added])


@pytest.mark.slow
@each_page(list(filter(is_runnable, PAGES)))
def test_a_pages_code_runs(page, scratch, monkeypatch, capsys):
    # The first run keeps its budget, since its page says that it learns.
    is_shrunk, train, namespace, printed = page != FIRST_RUN, repertory.train, {}, ""
    monkeypatch.setattr(repertory, "train", lambda **given: train(**shrunk(given)))
    for block in (each for each in blocks(page) if each.is_run):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", block.text):
            (scratch / file[1]).write_text(block.text)
            importlib.invalidate_caches()
        elif block.language == "python":
            exec(compile(block.text, page.name, "exec"), namespace)
        elif block.language == "sh":
            for words in commands(block):
                run_command(*words, is_shrunk=is_shrunk)
            printed = capsys.readouterr().out
        else:
            assert block.language == "text"
            assert not shapes(block.text) - shapes(printed), printed


def shapes(output):
    """Its lines without their figures, and without those that depend on the machine or on Ray."""
    lines = (re.sub(r"-?\d[\d,.:]*", "0", line) for line in output.splitlines())
    varying = "...", "Starting in", "Updates run", "env steps 0 (", "Ray"
    return {line for line in lines if not line.startswith(varying)}


@each_page(PAGES)
def test_blocks_that_cannot_run_here_are_sound(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for block in (each for each in blocks(page) if not each.is_run and each.language != "text"):
        if block.language == "python":
            compile(block.text, page.name, "exec")
            continue
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True, timeout=30)
        for path in re.findall(r"\bdeploy/\S+", block.text):
            assert (ROOT / path).exists()
        for names in re.findall(r"\.\[(.*)\]", block.text):
            assert set(names.split(",")) <= set(project["optional-dependencies"])
        for words in commands(block):
            if words[:2] == ["ray", "submit"]:
                check_arguments("train", *words[words.index("--") + 1 :])
            elif words[0] == "repertory":
                check_arguments(*words[1:])
            elif words[0] == "make":
                assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
            elif words[:2] == ["python", "-m"]:
                assert importlib.util.find_spec(words[2])


def check_arguments(name, *arguments):
    parsed = COMMANDS[name].make_context(name, list(arguments)).params
    if name == "train":
        repertory.load_config(parsed["source"], **given_by(parsed))


def unknown_settings(text):
    """Those in backticks or after --set. An `algo` key may belong to any algorithm."""
    named = re.findall(rf"(?:`|--set )((?:{'|'.join(SECTIONS)})\.(?!jsonl?|proto|KEY)\w+)", text)
    return [key for key in named if key not in all_keys()]


def test_a_setting_that_does_not_exist_is_found_in_every_section():
    assert not unknown_settings("`algo.lr`, `algo.dueling`, --set algo.temperature=1, `run.seed`")
    for section in SECTIONS:
        assert unknown_settings(f"`{section}.gama`") == [f"{section}.gama"]
        assert unknown_settings(f"--set {section}.gama=1") == [f"{section}.gama"]


@each_page(PAGES)
def test_links_and_settings_in_the_manual_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    # The changelog also names settings that are gone, and blocks may declare their own.
    assert page.name == "CHANGELOG.md" or not unknown_settings(BLOCK.sub("", text))
    assert page == README or f"{page.name})" in README.read_text()


def test_the_generated_references_equal_the_code():
    pages = runpy.run_path(ROOT / "scripts/generate_reference.py")["pages"]()
    assert {path.stem for path in pages} == {"algorithms", "commands", "configuration", "metrics"}
    for path, text in pages.items():
        assert path.read_text() == text, "run `make generate`"


def test_other_libraries_names_lead_to_the_same_settings_in_the_manual_and_in_errors():
    section = (ROOT / "docs/from-sb3.md").read_text().split("\n## ")[2]
    rows = re.findall(r"^\|(.*`.*)\|(.*`.*)\|$", section, re.MULTILINE)
    assert len(rows) == section.count("\n|") - 2
    for theirs, ours in rows:
        settings = re.findall(r"`(\w+\.\w+)", ours)
        same_names = {key.partition(".")[2]: key for key in settings}
        for name in re.findall(r"`(\w+)`", theirs):
            assert PEERS_NAMES.get(name, same_names.get(name)) in settings, name


def test_every_key_of_the_summary_and_every_public_name_is_documented(tmp_path):
    train_inline(tmp_path)
    metrics, policies = ((ROOT / f"docs/{name}.md").read_text() for name in ("metrics", "policies"))
    assert not [key for key in summary(tmp_path) if f"`{key}`" not in metrics]
    assert not [name for name in repertory.__all__ if f"`{name}" not in policies]
    assert all(getattr(repertory, name) for name in repertory.__all__)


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
    (script,) = [block.text for block in blocks(README) if block.is_run]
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


@pytest.mark.slow
def test_the_tank_is_run_better_than_in_its_logs(scratch, capsys):
    example = runpy.run_path(str(ROOT / "examples/tank_logs.py"), run_name="__main__")
    offline, live = map(
        float, re.findall(r"offline (\S+), live (\S+)", capsys.readouterr().out)[-1]
    )
    assert min(offline, live) > 50 * example["read_logs"]()["reward"].mean() / 2


@pytest.mark.ray
@pytest.mark.slow
def test_the_sweep_finds_the_better_learning_rate(tmp_path):
    assert "best: {'lr': 0.003}" in run_example("tune_sweep.py", tmp_path)


@pytest.mark.slow
def test_the_curriculum_solves_its_final_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, results = runpy.run_path(str(ROOT / "examples/curriculum.py")), []
    given = {"id": "examples.curriculum:Needle", "max_episode_steps": 40}
    for radius, callback in (1.4, example["advance"]), (0.15, None):
        run = {
            "inline": True,
            "stop_success": 0.95,
            "env_steps": results[0].env_steps if results else 10**6,
        }
        env, held = given | {"attributes": {"radius": radius}}, {"attributes": {"radius": 0.15}}
        results.append(
            repertory.train(env=env, eval=held, run=run, on_evaluation=callback, quiet=True)
        )
    assert [each.success_rate for each in results] == [1, 0]
