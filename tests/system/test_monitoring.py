"""The files in deploy/, against a real Prometheus and the schemas of Grafana and Ray."""

import json
import runpy
import subprocess
import typing
from enum import Enum
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from prometheus_client.parser import text_string_to_metric_families

from repertory import load_config
from repertory.monitor.prometheus import PrometheusSink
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
    assert {p["datasource"]["uid"] for p in json.loads(DASHBOARD)["panels"] if "targets" in p} == {
        source["uid"]
    }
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
