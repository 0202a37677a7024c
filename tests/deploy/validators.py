"""The deployment files under their own tools. `make deploy-check` installs those and runs this."""

import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from benchmarks.harness.servers import LocalServer, free_port
from spectre.gateway.config import loader
from spectre.gateway.tools.demo.servers import GATEWAY
from tests.deploy import shipped
from tests.deploy.shipped import (
    CHART,
    COMPOSE,
    CONFIGS,
    HELM,
    KUBERNETES,
    LAYOUTS,
    ROOT,
    flag,
    named,
    read,
)
from tests.proxy.scripted import Engine, Front, answer, until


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


def check_manifests(text, folder):
    built = folder / "built.yaml"
    built.write_text(text)
    objects = list(yaml.safe_load_all(text))
    printed = run("kubernetes-validate", "--strict", built).stdout
    # It only warns of a kind that it has no schema for, even a misspelt one.
    assert printed.count(" passed ") == sum(each["kind"] != "PodMonitor" for each in objects)

    # Schemas cannot tell whether a selector or a port's name leads anywhere.
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    for each in objects:
        if selector := each.get("spec", {}).get("selector"):
            labels = selector.get("matchLabels", selector).items()
            [pod] = [pod for pod in pods if labels <= pod["metadata"]["labels"].items()]
            ports = [port for container in pod["spec"]["containers"] for port in container["ports"]]
            for port in each["spec"].get("ports", ()):
                assert named(ports, port["targetPort"])["containerPort"] == port["port"]
            for endpoint in each["spec"].get("podMetricsEndpoints", ()):
                assert named(ports, endpoint["port"])
    for pod in pods:
        mounts = [mount for each in pod["spec"]["containers"] for mount in each["volumeMounts"]]
        assert {m["name"] for m in mounts} == {v["name"] for v in pod["spec"]["volumes"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kubernetes(layout, tmp_path):
    check_manifests(run("kustomize", "build", KUBERNETES / layout).stdout, tmp_path)


class Release:
    """The chart as rendered from a layout's example, with more values on top."""

    def __init__(self, folder, layout, values=None):
        more = folder / "values.yaml"
        more.write_text(values or "{}")
        self.source = [CHART, "--values", HELM / f"{layout}.yaml", "--values", more]
        self.text = run("helm", "template", "big", *self.source).stdout
        self.objects = {each["kind"]: each for each in yaml.safe_load_all(self.text)}
        self.pod = self.objects["Deployment"]["spec"]["template"]

    def container(self, name):
        return named(self.pod["spec"]["containers"], name)

    def config(self, keys=None):
        """As the gateway loads it from its mounts, with `keys` in the Secret."""
        gateway = self.container("gateway")
        mounts = {mount["name"]: Path(mount["mountPath"]) for mount in gateway["volumeMounts"]}
        config_map = self.objects["ConfigMap"]
        volume = named(self.pod["spec"]["volumes"], "config")
        assert volume["configMap"]["name"] == config_map["metadata"]["name"]
        files = {
            mounts["config"] / name: text.encode() for name, text in config_map["data"].items()
        }
        keys = shipped.secret_keys() if keys is None else keys
        files |= {mounts["keys"] / key: key.encode() for key in keys}
        return loader.load(Path(flag(gateway["args"], "config")), files.__getitem__)


def secrets_of(container):
    """The key that each variable needs from the Secret."""
    found = {each["name"]: each.get("valueFrom") for each in container.get("env", ())}
    references = {name: source["secretKeyRef"] for name, source in found.items() if source}
    return {name: each["key"] for name, each in references.items() if not each.get("optional")}


# Helm reads `off` as false and numbers as floats, and sorts the tail `a` before its target.
EVERY_VALUE = """
replicas: 3
image: {repository: example.org/gateway, tag: "1.0", pullPolicy: Always}
config:
  limits: {body: 8000000}
  models:
    big: {speculate: 10%, lookup: off, drafters: [a, small]}
    a: {urls: "a:30000", lend: off, key_file: /etc/spectre-keys/link-key}
shutdown: {delaySeconds: 0, drainSeconds: 3600}
args: [--workers=2]
env: [{name: A, value: b}]
engine:
  type: sglang
  args: ['--json-model-override-args={"a": 1}']
  env: [{name: A, value: b}]
  cache: {persistentVolumeClaim: {claimName: models}}
podMonitor: {enabled: true, labels: {release: prometheus}}
podLabels: {team: a, app.kubernetes.io/name: other}
podAnnotations: {prometheus.io/scrape: "false"}
imagePullSecrets: [{name: registry}]
nodeSelector: {pool: gpu}
tolerations: [{key: nvidia.com/gpu, operator: Exists}]
affinity: {nodeAffinity: {}}
"""
NO_KEYS = "secret: {clientKeys: false, engineKey: false, linkKey: false}"


@pytest.mark.parametrize("values", [None, EVERY_VALUE, NO_KEYS], ids=["example", "all", "no-keys"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_chart(layout, values, tmp_path):
    release = Release(tmp_path, layout, values)
    run("helm", "lint", "--strict", *release.source)
    check_manifests(release.text, tmp_path)

    has_keys = values != NO_KEYS
    config, gateway = release.config(None if has_keys else ()), release.container("gateway")
    assert next(iter(config.models)) == "big"
    assert config.models["big"].key == ("engine-key" if has_keys else None)
    assert config.client_keys == (("client-keys",) if has_keys and layout == "front-door" else ())
    assert secrets_of(gateway) == ({"SPECTRE_LINK_KEY": "link-key"} if has_keys else {})
    assert named(release.pod["spec"]["volumes"], "keys")["secret"]["optional"] != has_keys
    ports = {port["name"]: port["containerPort"] for port in gateway["ports"]}
    assert ports == {"http": config.listen.port, "status": config.status_listen.port}
    grace = release.pod["spec"]["terminationGracePeriodSeconds"]
    assert grace > config.shutdown.delay + config.shutdown.drain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_charts_gateway_is_the_layouts(layout, tmp_path):
    pod = shipped.by_kind(KUBERNETES / layout / "gateway.yaml")["Deployment"]["spec"]["template"]
    wanted = named(pod["spec"]["containers"], "gateway")
    release = Release(tmp_path, layout)
    found = release.container("gateway")
    assert {key: found[key] for key in wanted} == wanted | {"image": found["image"]}
    assert release.pod["metadata"]["annotations"] == pod["metadata"]["annotations"]


def test_config_values_keep_their_meaning_through_helm(tmp_path):
    config = Release(tmp_path, "front-door", EVERY_VALUE).config()
    big, tail = config.models["big"], config.models["a"]
    assert (big.speculate, big.lookup, tail.lend, tail.key) == (0.1, "off", "off", "link-key")
    assert config.limits.body == 8_000_000


@pytest.mark.parametrize(
    ("engine", "key", "ready"),
    [("vllm", "VLLM_API_KEY", "/health"), ("sglang", "ENGINE_KEY", "/ready")],
)
def test_the_sidecars_engine_is_the_target_that_its_config_names(engine, key, ready, tmp_path):
    release = Release(tmp_path, "sidecar", f"engine: {{type: {engine}}}")
    container = release.container("engine")
    [url] = release.config().models[flag(container["args"], "served-model-name")].urls
    port = named(container["ports"], "engine")["containerPort"]
    assert url.address.port == int(flag(container["args"], "port")) == port
    assert named(container["env"], "SPECTRE_TARGET")["value"] == "1"
    assert secrets_of(container) == {key: "engine-key", "SPECTRE_LINK_KEY": "link-key"}
    assert ("--api-key=$(ENGINE_KEY)" in container["args"]) == (engine == "sglang")
    assert container["readinessProbe"]["httpGet"]["path"] == ready
    name = container["image"].partition(":")[0]
    dockerfile = (ROOT / "Dockerfile").read_text()
    stage = re.search(rf"-t {name} --target (\S+)", dockerfile)[1]
    assert f"FROM ${{{engine.upper()}_IMAGE}} AS {stage}\n" in dockerfile


@pytest.mark.parametrize(
    ("layout", "values", "complaint"),
    [
        ("front-door", "mode: beside", "/mode"),
        ("front-door", "replicaCount: 3", "replicaCount"),
        ("front-door", "config: {listen: 9000}", "/config/listen"),
        ("front-door", "config: {client_keys: [hunter2]}", "/config/client_keys"),
        ("front-door", "config: {models: {big: {key: hunter2}}}", "/big/key"),
        ("front-door", "config: {models: {other: {lend: drain}}}", "other needs urls"),
        ("front-door", "config: {models: null}", "needs a model"),
        ("sidecar", "engine: {type: ollama}", "/engine/type"),
        ("sidecar", "engine: {model: ''}", "needs engine.model"),
        ("sidecar", "engine: {name: ''}", "needs engine.name"),
        ("sidecar", "engine: {name: other}", 'the entry "other"'),
        ("sidecar", "config: {models: {big: {urls: [30001]}}}", "without urls"),
    ],
)
def test_the_chart_refuses(layout, values, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        Release(tmp_path, layout, values)


def test_the_inference_pool_leads_to_the_sidecars(tmp_path):
    release = Release(tmp_path, "sidecar")
    labels = release.pod["metadata"]["labels"]
    pool = read(HELM / "inference-pool/pool.yaml")
    servers = read(HELM / "inference-pool/router.yaml")["router"]["modelServers"]
    selector = release.objects["Deployment"]["spec"]["selector"]
    assert pool["spec"]["selector"] == {"matchLabels": servers["matchLabels"]} == selector
    ports = [{"number": release.config().listen.port}]
    assert pool["spec"]["targetPorts"] == servers["targetPorts"] == ports
    assert labels["llm-d.ai/engine-type"] == servers["type"]
    [rule] = read(HELM / "inference-pool/route.yaml")["spec"]["rules"]
    group = pool["apiVersion"].partition("/")[0]
    name = pool["metadata"]["name"]
    assert rule["backendRefs"] == [{"group": group, "kind": pool["kind"], "name": name}]


@pytest.fixture
async def sidecar(tmp_path):
    """A gateway on the chart's config, with free ports in place of the pod's."""
    target, tail = await Engine("target").start(), await Engine("tail").start()
    models = {"small": {"urls": tail.url}, "a": {"urls": tail.url, "drafters": "small"}}
    values = {"config": {"models": models}, "shutdown": {"delaySeconds": 0}}
    release = Release(tmp_path, "sidecar", json.dumps(values))
    front, status = Front(free_port()), Front(free_port())
    moves = {
        "0.0.0.0:8000": f"127.0.0.1:{front.port}",
        "0.0.0.0:9000": f"127.0.0.1:{status.port}",
        "http://127.0.0.1:30000": target.url,
        "/etc/spectre-keys": str(tmp_path),
    }
    text = release.objects["ConfigMap"]["data"]["spectre.yaml"]
    (tmp_path / "spectre.yaml").write_text(re.sub("|".join(moves), lambda m: moves[m[0]], text))
    (tmp_path / "engine-key").write_text("hunter2")
    *shell, script = release.container("engine")["lifecycle"]["preStop"]["exec"]["command"]
    assert script.count("/9000") == 1
    hook = [*shell, script.replace("/9000", f"/{status.port}")]
    command = [*GATEWAY, "serve", "--config", tmp_path / "spectre.yaml"]
    with LocalServer(command, status.port, tmp_path / "log") as server:
        server.ready_path = "/spectre/ready"
        await asyncio.to_thread(server.wait)
        yield server.process, front, target, hook
        front.close()
    target.stop()
    tail.stop()


async def test_an_endpoint_picker_reads_the_engine_through_the_sidecar(sidecar):
    _, front, target, _ = sidecar
    for path, status in [("/metrics", 200), ("/health", 200), ("/health", 503)]:
        target.reply = answer(b"vllm:num_requests_waiting 3\n", status)
        reply = await front.ask(path)
        assert (reply.status, reply.body) == (status, b"vllm:num_requests_waiting 3\n")
        assert target.seen.pop().target == path


async def test_the_sidecars_engine_is_stopped_only_after_the_drain(sidecar):
    gateway, front, target, hook = sidecar
    target.reply = None
    client = await front.begin(body={"model": "big"})
    held = await target.next()
    gateway.terminate()
    waiting = await asyncio.create_subprocess_exec(*hook)
    await asyncio.sleep(1.5)
    assert waiting.returncode is None
    await held.send(answer())
    assert (await client.message()).status == 200
    await until(lambda: waiting.returncode == 0)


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
