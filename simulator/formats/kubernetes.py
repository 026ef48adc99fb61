"""Kubernetes manifests that run a plan: an Indexed Job with one torchrun in each pod.

The pods start no shell, so no text of the user's is ever read as code.
"""

import base64
import gzip
import json
import math
import signal
from collections.abc import Sequence
from typing import Any

from pipeloom.simulator.base.documents import format_yaml
from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import GIB, KIB
from pipeloom.simulator.base.schema import input_errors
from pipeloom.simulator.formats.export_options import ExportOptions
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_to_dict
from pipeloom.simulator.spec.mesh import ranks_per_node
from pipeloom.simulator.spec.models.lookup import is_hub_id
from pipeloom.simulator.spec.models.parameters import parameter_count
from pipeloom.simulator.spec.models.presets import preset_name
from pipeloom.simulator.spec.run_options import ONE_SIGNAL_VARIABLE, RunOptions, as_flags, flag_of
from pipeloom.simulator.spec.setup import Setup

Manifest = dict[str, Any]

_PORT = 29500
_VOLUME, _PLAN_FOLDER, _PLAN_FILE = "/data", "/etc/pipeloom", "plan.json.gz"
_USER = 1000  # The image's.
_RESTARTS = 5  # After a fault. Each fails every pod once.
_SAVING_S = 600  # From SIGTERM to SIGKILL.
_STOPPED = [128 + signal.SIGUSR1.value, 128 + signal.SIGTERM.value]
_BAD_INPUT = 2
_MAX_PLAN_BYTES = 1024 * KIB  # A ConfigMap's limit.
_MAX_ANNOTATED_BYTES = 250 * KIB  # `kubectl apply` copies the object into an annotation.
_CHECKPOINT_BYTES = 12  # For each parameter: its weight, and Adam's two moments.
_SPARE_GIB = 20


def kubernetes_manifests(plan: Plan, notes: Sequence[str], options: ExportOptions) -> str:
    name, setup = options.job_name or "pipeloom", plan.setup
    run = _run_options(name, options)
    packed = gzip.compress(json.dumps(plan_to_dict(plan)).encode(), mtime=0)
    if len(packed) > _MAX_PLAN_BYTES:
        raise LimitError(
            "cannot export to kubernetes: with this many jobs the plan is over a ConfigMap's "
            "limit of 1 MiB. Use fewer stages or micro-batches."
        )
    encoded = base64.b64encode(packed).decode()
    manifests = [
        _object("v1", "ConfigMap", name, binaryData={_PLAN_FILE: encoded}),
        *([] if options.volume_claim else [_claim(name, setup, run)]),
        _object("v1", "Service", name, spec=_service(name)),
        _object("batch/v1", "Job", name, spec=_job(name, setup, run, options)),
    ]
    server_side = " --server-side" if len(encoded) > _MAX_ANNOTATED_BYTES else ""
    header = [
        f"Runs a plan for {setup.gpus} ranks: {str(setup.mesh).replace('×', 'x')}.",
        f"  kubectl apply{server_side} -f FILE",
        f"  kubectl logs -f -l batch.kubernetes.io/job-name={name} --max-log-requests 1000",
        f"  kubectl delete job,service,configmap {name}    # Keeps the volume, with the run.",
        *notes,
    ]
    comments = "".join(f"# {' '.join(line.splitlines())}\n" for line in header)
    return comments + "".join(map(_document, manifests))


def _document(manifest: Manifest) -> str:
    """Kubernetes reads YAML 1.1, where `no` is not a string, but takes no directive."""
    return format_yaml(manifest, (1, 1)).removeprefix("%YAML 1.1\n")


def kubernetes_notes(plan: Plan) -> list[str]:
    name = plan.setup.model_name
    if name is None or preset_name(name) or is_hub_id(name):
        return []
    return [f"The model is a path, which the pods must have too. They start in {_VOLUME}."]


def _run_options(name: str, options: ExportOptions) -> RunOptions:
    with input_errors("run_options"):
        given = RunOptions.normal_keys(options.run_options or {})
        for key in given.keys() & {"overwrite", "auto_resume"}:
            raise InputError(
                f"{flag_of(key)} is not for a pod, which goes on from its last checkpoint. To "
                "start again, choose another job name.",
                "run_options",
            )
        keys = {"out": f"{_VOLUME}/runs/{name}", "auto_resume": True} | given
        if RunOptions.parse(keys).kind == "training" and not given.get("no_save"):
            keys = {"checkpoint_every": 100} | keys
        return RunOptions.parse(keys)


def _object(api_version: str, kind: str, name: str, **body: Any) -> Manifest:
    labels = {"app.kubernetes.io/name": "pipeloom", "app.kubernetes.io/instance": name}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | body


def _nodes(setup: Setup) -> int:
    return setup.gpus // ranks_per_node(setup.gpus, setup.gpus_per_node)


def _claim(name: str, setup: Setup, run: RunOptions) -> Manifest:
    # The kept checkpoints, the one being written, and one's size for the download and the export.
    copies = (run.keep_checkpoints or 2) + 2
    parameters = parameter_count(setup.model) if setup.model else 0
    gib = _SPARE_GIB + math.ceil(copies * _CHECKPOINT_BYTES * parameters / GIB)
    spec = {
        "accessModes": ["ReadWriteMany" if _nodes(setup) > 1 else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{gib}Gi"}},
    }
    return _object("v1", "PersistentVolumeClaim", name, spec=spec)


def _service(name: str) -> Manifest:
    return {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": name},
        "ports": [{"name": "rendezvous", "port": _PORT}],
    }


def _job(name: str, setup: Setup, run: RunOptions, options: ExportOptions) -> Manifest:
    nodes = _nodes(setup)
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": _STOPPED}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [_BAD_INPUT]}},
    ]
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _SAVING_S,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # They would set variables such as PIPELOOM_PORT.
        "securityContext": {"fsGroup": _USER, "fsGroupChangePolicy": "OnRootMismatch"},
        "containers": [_container(name, setup, run, options.image or "pipeloom:latest")],
        "volumes": [
            {"name": "plan", "configMap": {"name": name}},
            {"name": "data", "persistentVolumeClaim": {"claimName": options.volume_claim or name}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # The default 64 MiB starves NCCL.
        ],
    }
    return {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": _RESTARTS * nodes,
        "podFailurePolicy": {"rules": rules},
        "template": {"spec": pod},
    }


def _container(name: str, setup: Setup, run: RunOptions, image: str) -> Manifest:
    nodes = _nodes(setup)
    per_node = setup.gpus // nodes
    variables = {
        "MASTER_ADDR": f"{name}-0.{name}",
        "MASTER_PORT": str(_PORT),
        ONE_SIGNAL_VARIABLE: "1",  # A drain signals several pods, and SIGKILL ends a slow save.
        "HF_HOME": f"{_VOLUME}/cache/huggingface",
        "PIPELOOM_CACHE": f"{_VOLUME}/cache/pipeloom",
    }
    token = {"secretKeyRef": {"name": "huggingface", "key": "token", "optional": True}}
    flags = as_flags(run.model_dump(mode="json"))
    gpus = {"resources": {"limits": {"nvidia.com/gpu": per_node}}}
    return {
        "name": "pipeloom",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "workingDir": _VOLUME,
        "command": [
            *("python", "-m", "pipeloom.executor.launch.agent"),
            *(f"--nnodes={nodes}", f"--nproc-per-node={per_node}"),
            "--node-rank=$(JOB_COMPLETION_INDEX)",
            *("--master-addr=$(MASTER_ADDR)", "--master-port=$(MASTER_PORT)"),
            *("-m", "pipeloom.executor", "run", f"{_PLAN_FOLDER}/{_PLAN_FILE}"),
        ],
        "args": [flag.replace("$", "$$") for flag in flags],  # Kubernetes expands $(NAME).
        "env": [
            *({"name": key, "value": value} for key, value in variables.items()),
            {"name": "HF_TOKEN", "valueFrom": token},
        ],
        **({} if setup.device.name == "cpu" else gpus),
        "volumeMounts": [
            {"name": "plan", "mountPath": _PLAN_FOLDER, "readOnly": True},
            {"name": "data", "mountPath": _VOLUME},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
