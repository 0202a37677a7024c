"""The deployment files under their own tools. `make deploy-check` installs those and runs this."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.deploy import shipped
from tests.deploy.shipped import COMPOSE, CONFIGS, KUBERNETES, LAYOUTS, ROOT, named


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint is not on the PATH")
def test_the_dockerfile():
    run("hadolint", "--failure-threshold", "warning", "Dockerfile")


@pytest.mark.parametrize("profile", ["gpu", "cpu"])
def test_compose(profile):
    done = run("docker-compose", "-f", COMPOSE, "--profile", profile, "config", "--format", "json")
    assert not done.stderr
    services = json.loads(done.stdout)["services"]
    engines = {f"target-{profile}", f"tail-{profile}"}
    assert services.keys() == {"gateway", "prometheus", "grafana", *engines}
    stages = re.findall(r"^FROM .* AS (.*)", (ROOT / "Dockerfile").read_text(), re.M)
    for build in (each["build"] for each in services.values() if "build" in each):
        assert build["context"] == str(ROOT.resolve()) and build["target"] in stages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kubernetes(layout, tmp_path):
    built = tmp_path / "built.yaml"
    built.write_text(run("kustomize", "build", KUBERNETES / layout).stdout)
    run("kubernetes-validate", "--strict", built)

    # Schemas cannot tell whether a selector or a port's name leads anywhere.
    objects = list(yaml.safe_load_all(built.read_text()))
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    for each in objects:
        if selector := each.get("spec", {}).get("selector"):
            labels = selector.get("matchLabels", selector).items()
            [pod] = [pod for pod in pods if labels <= pod["metadata"]["labels"].items()]
            ports = [port for container in pod["spec"]["containers"] for port in container["ports"]]
            for port in each["spec"].get("ports", ()):
                assert named(ports, port["targetPort"])["containerPort"] == port["port"]


def test_the_dashboard_reaches_kubernetes_whole():
    built = yaml.safe_load_all(run("kustomize", "build", KUBERNETES / "monitoring").stdout)
    [data] = [each["data"] for each in built if each["kind"] == "ConfigMap"]
    assert data == {"spectre.json": (CONFIGS / "grafana/spectre.json").read_text()}


def test_prometheus_config_and_rules(tmp_path):
    shutil.copy(COMPOSE.with_name("prometheus.yaml"), tmp_path)
    (tmp_path / "rules").symlink_to(CONFIGS / "prometheus")  # as Compose mounts it
    printed = run("promtool", "check", "config", tmp_path / "prometheus.yaml").stdout
    assert f"{len(shipped.alerts())} rules found" in printed


def test_alerts_fire_when_they_should():
    run("promtool", "test", "rules", "tests/deploy/alert_cases.yaml")


def test_dashboard_queries_parse(tmp_path):
    rules = [
        {"record": f"query{number}", "expr": re.sub(r"\$__\w+", "5m", query["expr"])}
        for number, query in enumerate(shipped.dashboard_queries())
    ]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
