"""The files in deploy/, against a real Prometheus and the schemas of Grafana and Ray."""

import json
import runpy
import subprocess
import sys
import tomllib
import typing
from contextlib import ExitStack, suppress
from enum import Enum
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.runs import eventually
from repertory import load_config
from repertory.monitor.prometheus import PORTS, PrometheusSink
from repertory.monitor.status import Status
from repertory.store.checkpoints import Totals
from tests.system.support import ROOT, require

DEPLOY = ROOT / "deploy"
DASHBOARD = (DEPLOY / "grafana/dashboards/repertory.json").read_text()


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_config_and_the_alerts_fire_as_they_should(arguments):
    require("promtool")
    subprocess.run(
        ["promtool", *arguments.split()], cwd=DEPLOY / "prometheus", check=True, timeout=60
    )


def test_a_runs_name_stays_text_in_its_labels():
    name = 'a"} 1\nb\\'
    exporter = PrometheusSink(name, "127.0.0.1", 0)
    exporter.show(Status(totals=Totals(env_steps=7)))
    try:
        families = {
            f.name: f
            for f in text_string_to_metric_families(fetch(f"http://127.0.0.1:{exporter.port}"))
        }
    finally:
        exporter.close()
    (sample,) = families["repertory_env_steps"].samples
    assert (sample.labels, sample.value) == ({"run": name}, 7)


SINK = """
import sys
from repertory.monitor.prometheus import PrometheusSink
from repertory.monitor.status import Status

sink = PrometheusSink(sys.argv[1], "127.0.0.1", None)
sink.show(Status("running"))
sink.show(Status(input()))
sink.close()
"""


@pytest.mark.slow
def test_prometheus_finds_runs_by_itself_sees_their_end_and_alerts_on_a_death(tmp_path):
    """In a network of its own, so that it scrapes no port of anything else."""
    require("prometheus")
    script = f"from {__name__} import watch_three_runs; watch_three_runs({str(tmp_path)!r})"
    command = [ROOT / "scripts/sealed", sys.executable]
    subprocess.run([*command, "-c", script], cwd=ROOT, check=True, timeout=200)


def watch_three_runs(folder):
    def query(expression):
        with suppress(OSError):
            reply = fetch(f"http://127.0.0.1:9090/api/v1/query?{urlencode({'query': expression})}")
            return sorted(each["metric"]["run"] for each in json.loads(reply)["data"]["result"])

    with ExitStack() as stack:

        def begin(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        files = f"--config.file={DEPLOY}/prometheus/prometheus.yml", f"--storage.tsdb.path={folder}"
        begin("prometheus", *files, "--web.listen-address=127.0.0.1:9090")
        names = ["dies", "fails", "finishes"]
        dies, fails, finishes = (
            begin(sys.executable, "-c", SINK, name, stdin=subprocess.PIPE) for name in names
        )
        eventually(lambda: query("repertory_run_info") == names)
        finishes.communicate(b"finished")
        fails.communicate(b"failed")
        dies.kill()
        eventually(lambda: query('ALERTS{alertname="RepertoryRunFailed"}') == ["fails"])
        assert eventually(lambda: query('ALERTS{alertname="RepertoryDriverDied"}')) == ["dies"]
        assert query('max_over_time(repertory_run_info{status="finished"}[5m])') == ["finishes"]


def conforms(value, kind):
    """Whether a value has the type that Grafana's schema gives it, all the way down."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return any(conforms(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(conforms(item, arguments[-1]) for item in items)
    if issubclass(kind, Enum):
        return value in list(kind)
    fields = typing.get_type_hints(type(value)) if hasattr(value, "to_json") else {}
    return isinstance(value, (int, float) if kind is float else kind) and all(
        conforms(getattr(value, name), each) for name, each in fields.items()
    )


def fits_grafanas_schema(data):
    register_default_plugins()
    for marks in data["annotations"]["list"]:  # The Prometheus source's own keys.
        del marks["useValueForTime"], marks["titleFormat"]
    model = Dashboard.from_json(data)
    # Keys that the schema does not know are dropped on the way through.
    return conforms(model, Dashboard) and json.loads(JSONEncoder().encode(model)) == data


def test_the_dashboard_is_current_and_fits_grafanas_schema():
    assert runpy.run_path(DEPLOY / "grafana/build_dashboard.py")["build"]() + "\n" == DASHBOARD
    assert fits_grafanas_schema(json.loads(DASHBOARD))
    for right, wrong in ('"unit"', '"units"'), ('"h": 7', '"h": "7"'), ('"multi"', '"many"'):
        assert not fits_grafanas_schema(json.loads(DASHBOARD.replace(right, wrong)))


def test_the_monitoring_files_refer_to_each_other():
    source = yaml.safe_load(
        (DEPLOY / "grafana/provisioning/datasources/prometheus.yaml").read_text()
    )["datasources"][0]
    board = json.loads(DASHBOARD)
    chooser = board["templating"]["list"][0]
    assert (chooser["type"], chooser["query"]) == ("datasource", source["type"])
    used = {panel["datasource"]["uid"] for panel in board["panels"] if "targets" in panel}
    assert used == {f"${{{chooser['name']}}}"}
    for name in "targets.yml", "targets-desktop.yml":
        (group,) = yaml.safe_load((DEPLOY / "prometheus" / name).read_text())
        assert [int(target.rpartition(":")[2]) for target in group["targets"]] == list(PORTS)
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert (
        f"--web.listen-address={urlsplit(source['url']).netloc}"
        in services["prometheus"]["command"]
    )
    mounts = [
        volume.partition(":")[0] for service in services.values() for volume in service["volumes"]
    ]
    assert [(DEPLOY / mount).is_dir() for mount in mounts if mount.startswith("./")] == [True] * 3


@pytest.mark.parametrize("name", ["on-premises", "aws"])
def test_cluster_files_fit_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = yaml.safe_load((DEPLOY / f"clusters/{name}.yaml").read_text())
    validate_config(prepare_config(config))
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    (package,) = packages["targets"]["wheel"]["packages"]
    linked = [path.resolve().name for path in (ROOT / package).iterdir() if path.is_symlink()]
    needed = {package, *linked, "pyproject.toml", "README.md"}
    assert needed | {"constraints.txt", "deploy"} == set(config["file_mounts"].values())
    with pytest.raises(Exception, match="max_worker"):
        validate_config(prepare_config(config) | {"max_worker": 1})


def test_the_placement_config_asks_for_labels_that_the_clusters_have():
    config = load_config(DEPLOY / "placement.yaml", env="Pendulum-v1")
    wanted = {
        getattr(config, section).labels["role"]
        for section in ("learner", "replay", "eval", "actors")
    }
    aws = yaml.safe_load((DEPLOY / "clusters/aws.yaml").read_text())[
        "available_node_types"
    ].values()
    kuberay = yaml.safe_load((DEPLOY / "kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    for nodes in aws, [kuberay["headGroupSpec"], *kuberay["workerGroupSpecs"]]:
        assert {node["labels"]["role"] for node in nodes} == wanted
