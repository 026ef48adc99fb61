"""The manifests are held to Kubernetes' own schemas, and read with a YAML 1.1 parser as it does."""

import base64
import re
import tomllib

import pytest
import yaml
from kubernetes_validate import validate

from pipeloom.simulator import InputError, Scenario, export, load_plan, make_plan
from tests.paths import ROOT

LARGE = Scenario(model="llama3-70b", tp=8, pp=4, dp=2, zero=1, sequence_parallel=True)
SMALL = Scenario(model="tiny", device="cpu", pp=2)


def manifests(scenario, **options):
    text = export(make_plan(scenario), "kubernetes", **options).text
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def pod_of(found):
    return found["Job"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("scenario", "options"),
    [(LARGE, {}), (SMALL, {"job_name": "no", "volume_claim": "1e3", "image": "on"})],
)
def test_kubernetes_schemas_accept_them(scenario, options):
    found = manifests(scenario, **options)
    assert ("PersistentVolumeClaim" in found) == (not options)
    for manifest in found.values():
        validate(manifest, "1.33", strict=True)


def test_each_node_is_a_pod_that_finds_the_first(tmp_path):
    found = manifests(LARGE, job_name="llama")
    job, pod = found["Job"]["spec"], pod_of(found)
    [container] = pod["containers"]
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 8, 8)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert {"name": "MASTER_ADDR", "value": "llama-0.llama"} in container["env"]
    assert pod["subdomain"] == found["Service"]["metadata"]["name"] == "llama"
    assert found["Service"]["spec"]["clusterIP"] == "None"
    assert {"--auto-resume", "--out=/data/runs/llama"} <= {*container["args"]}
    claim = found["PersistentVolumeClaim"]["spec"]
    assert claim["accessModes"] == ["ReadWriteMany"]
    assert int(claim["resources"]["requests"]["storage"][:-2]) * 2**30 > 3 * 12 * 70e9
    [(name, packed)] = found["ConfigMap"]["binaryData"].items()
    (tmp_path / name).write_bytes(base64.b64decode(packed))
    assert load_plan(tmp_path / name).programs == make_plan(LARGE).programs


def test_a_file_name_stays_text():
    files = ["$(HF_TOKEN) `id`.jsonl", "b: c\n#.jsonl"]
    [container] = pod_of(manifests(SMALL, run_options={"data": files}))["containers"]
    assert container["command"][0] == "python"
    assert {"--data=$$(HF_TOKEN) `id`.jsonl", "--data=b: c\n#.jsonl"} <= {*container["args"]}


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("kubernetes", {"job_name": "My_Run"}, "job_name: should be up to 50 lower-case"),
        ("kubernetes", {"image": "a b"}, "image: should be an image's name"),
        ("kubernetes", {"run_options": {"step": 3}}, "Did you mean 'steps'"),
        ("kubernetes", {"run_options": {"overwrite": True}}, "--overwrite is not for a pod"),
        ("slurm", {"image": "a"}, "image is for an export to kubernetes, not to slurm"),
    ],
)
def test_a_bad_option_is_refused(target, options, cause):
    with pytest.raises(InputError, match=cause):
        export(make_plan(SMALL), target, **options)


def test_the_image_is_given_all_that_the_package_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert {*project["tool"]["setuptools"]["package-dir"].values(), "README.md"} <= {*copied}
    [extra] = re.findall(r"/source\[(\w+)\]", (ROOT / "Dockerfile").read_text())
    assert extra in project["project"]["optional-dependencies"]
