import pytest

from repertory import Config, InputError, load_config
from repertory.config import yaml_text
from repertory.config.layers import parse_assignments
from repertory.presets import preset_files
from tests.plans import to_yaml

CLEAN = """\
env:
  id: Pendulum-v1
  kwargs: {g: 0.001}
algo:
  name: td3
  lr: 0.0001
  hidden: [64, 32]
  layer_norm: true
replay:
  capacity: 1000000
run:
  seed: 10
"""


@pytest.fixture
def read(tmp_path):
    def from_file(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return from_file


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("0.0001", "1e-4").replace("0.001", "1E-3"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("1000000", '"1000000.0"'),
        CLEAN.replace("seed: 10", "seed: 010"),
        CLEAN.replace("td3", "TD3").replace("true", "Yes"),
        CLEAN.replace("algo:", "Algo:").replace("layer_norm", "Layer-Norm"),
        CLEAN.replace("[64, 32]", "64, 32"),
        "\t# \u201ca\u00a0note\u201d\n\t\n"
        + CLEAN.replace("64, ", "64,\t").replace("td3", "td3\t# b"),
        CLEAN.replace("lr: ", "lr:\t").replace("\n", " \t\n"),
        "---\n# a note\n" + CLEAN + "eval:\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16")),
    ],
)
def test_a_loosely_typed_file_reads_as_the_clean_one(read, variant):
    assert to_yaml(read(variant)) == to_yaml(read(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("lr:", "learning_rate:"),
            "unknown setting algo.learning_rate. Did you mean algo.lr",
        ),
        (CLEAN.replace("seed:", "batch_size:"), "Did you mean algo.batch_size"),
        (CLEAN.replace("replay:", "reply:"), "unknown section 'reply'. The nearest is replay"),
        (CLEAN + "gamma: 0.9\n", "Did you mean algo.gamma"),
        (CLEAN + "actors: 4\n", "actors is a section"),
        (CLEAN.replace("lr:", "temperature:"), "not a setting of td3, only of sac"),
        (CLEAN + "  seed: 2\n", "line 13: the key 'seed' is given twice"),
        (CLEAN + "  Seed: 2\n", "run.seed is given twice"),
        (CLEAN.replace("  lr", "\tlr"), "line 6: a tab is used for indentation"),
        (CLEAN.replace("0.0001", "0,99"), "algo.lr: write numbers without commas"),
        (CLEAN.replace("0.0001", ".nan"), "algo.lr: input should be"),
        (CLEAN.replace("0.0001", "NaN"), "algo.lr: input should be"),
        (CLEAN.replace("0.0001", "yes"), "algo.lr: expected a number"),
        (CLEAN.replace("0.0001", ""), "algo.lr: input should be a valid number"),
        (CLEAN.replace("1000000", "100"), r"warmup_rows \(5000\) is above replay.capacity \(100\)"),
        (CLEAN.replace("1000000", "1.5"), "replay.capacity: input should be a valid integer"),
        (CLEAN.replace("[64, 32]", "[64, 32"), "line 8"),
        (CLEAN + "pacing: {samples_per_insert: [8, 4]}", "from low to high"),
        (CLEAN + "exploration: {kind: epsilon, scale: 2}", "at most 1"),
        (CLEAN + "exploration: {kind: none, scale: 2}", "exploration.scale has no effect"),
        (CLEAN + "format: 4", "format 4"),
        ("env: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        (f"```yaml\n{CLEAN}```", "line 1: .*, at '`'"),
        ("- env", "must hold sections"),
        ("", "must hold sections"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not YAML text"),
    ],
)
def test_a_bad_file_is_refused_with_the_key_or_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "x" * 26_000_000, "larger than"),
        ("a: " + "[" * 50_000, "deeper than 64|maximum nesting depth"),
        ("a: " + "[" * 70 + "]" * 70, "deeper than 64"),
        (
            "a0: &a0 [1,1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)),
            "expanded",
        ),
        ("a: &a [*a]", "expanded"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_a_limit_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_set_reads_lists_mappings_and_text():
    layer = parse_assignments(
        [
            "algo.hidden=256,256",
            "env.kwargs.a=1e-3",
            "env.kwargs.b=x=y",
            "actors.labels=market=spot",
        ]
    )
    config = load_config({"env": {"id": "X", "kwargs": {"c": 1}}, "algo": "dqn"}, **layer)
    assert (config.algo.hidden, config.actors.labels) == ((256, 256), {"market": "spot"})
    assert config.env.kwargs == {"a": 0.001, "b": "x=y", "c": 1}


@pytest.mark.parametrize(
    "text", ["1e3", "010", "no", "None", "a: b", "\u201cq\u201d\t", "1:30", "$(x) `y`"]
)
def test_users_text_stays_text_in_a_saved_config(text):
    config = Config(env={"id": "X", "kwargs": {"value": text}}, algo="sac")
    assert yaml_text.parse(to_yaml(config), "")["env"]["kwargs"]["value"] == text


def test_defaults_follow_the_algorithm_and_yield_to_the_user():
    def config(**algo):
        return Config(env="X", algo=algo)

    assert (config(name="rainbow").replay.prioritized, config(name="dqn").replay.prioritized) == (
        True,
        False,
    )
    assert config(name="rainbow").exploration.scale == 0
    assert config(name="rainbow", noisy=False).exploration.final_scale == 0.05
    assert (config(name="d4pg").algo.atoms, config(name="d4pg", atoms=11).algo.atoms) == (51, 11)


def test_replacing_the_algorithm_brings_its_own_defaults():
    changed = Config(env="X", algo={"name": "rainbow", "lr": 0.5}).replace(algo={"name": "td3"})
    assert changed == Config(env="X", algo={"name": "td3", "lr": 0.5})


@pytest.mark.parametrize("name", sorted({*preset_files()} - {"sample-efficient"}))
def test_every_preset_resolves_and_is_named_for_its_task_and_algorithm(name):
    config, (task, algorithm, *_) = load_config(name), name.split("-")
    assert task in config.env.id.lower()
    assert config.algo.name == algorithm
