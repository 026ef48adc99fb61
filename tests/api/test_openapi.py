"""The OpenAPI document: complete, with examples that work, and true under schemathesis."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.serving import serving
from tests.paths import TESTS

CONTRACT = {
    "post": ["simulate", "compare", "timeline", "overlap", "search", "plans", "runs"],
    "get": ["plans", "plans/{plan_id}", "runs", "runs/{run_id}"],
}
CONTRACT["post"] += ["runs/{run_id}/cancel", "size", "diff", "calibrate", "files"]
CONTRACT["get"] += [f"runs/{{run_id}}/{part}" for part in ("events", "timeline", "log", "model")]
CONTRACT["delete"] = ["plans/{plan_id}", "runs/{run_id}", "files/{name}"]
SAMPLES = TESTS / "samples" / "v1"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


@pytest.fixture(scope="module")
def document(server):
    return server.client.get("/openapi.json").json()


def references(node):
    if isinstance(node, dict):
        yield from [node["$ref"]] if "$ref" in node else []
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from references(child)


def test_every_route_is_described_with_its_errors(document):
    for method, paths in CONTRACT.items():
        for path in paths:
            errors = document["paths"][f"/v1/{path}"][method]["responses"]["4XX"]
            assert list(errors["content"]) == ["application/problem+json"]
    assert not [path for path in document["paths"] if "view" in path]
    named = {reference.rpartition("/")[2] for reference in references(document)}
    assert named == set(document["components"]["schemas"])


def test_every_example_is_accepted(client, document):
    script = client.post("/v1/export?to=megatron", json={"model": "llama3-8b"}).content
    client.post("/v1/files?name=pretrain.sh", content=script)
    for path, operations in document["paths"].items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        if "application/json" not in content:
            continue
        query = {"/v1/export": {"to": "plan"}, "/v1/search": {"gpus": 4}}.get(path)
        for example in content["application/json"]["examples"].values():
            reply = client.post(path, json=example["value"], params=query)
            # The runs' examples are valid, but for a plan that this server does not have.
            assert reply.is_success or (path[:8], reply.status_code) == ("/v1/runs", 404), (
                reply.text
            )


def test_schemathesis_finds_no_failure(tmp_path):
    examples = os.environ.get("PIPELOOM_FUZZ_EXAMPLES", "6")
    data = tmp_path / "data"
    data.mkdir()
    shutil.copy(SAMPLES / "pipeloom.db", data)
    with serving(data, "--time-limit", "2") as server:
        # With a stored plan and a finished run, the routes that take an id get past their 404.
        [run] = server.client.get("/v1/runs").json()["items"]
        shutil.copytree(SAMPLES / "run", data / "runs" / run["id"])
        ids = f'"path.run_id" = "{run["id"]}"\n"path.plan_id" = "{run["plan_id"]}"'
        (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{ids}\n")
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--checks", f"{CHECKS},response_schema_conformance", "--phases", "fuzzing"),
            *("--max-examples", examples, "--seed", "1", "--generation-database", "none"),
            *("--exclude-method", "DELETE"),  # It would take the run from the other routes.
            *("--suppress-health-check", "all", "--request-timeout", "120"),
        ]
        found = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert found.returncode == 0, found.stdout + found.stderr
        assert server.metric("pipeloom_requests_total") > 100
        of_runs = 'method="GET",route="/v1/runs/{run_id}/timeline",status="200"'
        assert server.metric(f"pipeloom_requests_total{{{of_runs}}}") > 0
        assert server.metric('pipeloom_problems_total{type="internal"}') == 0
