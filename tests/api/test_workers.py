"""Time limits, full queues and ended workers.

A named pipe stands in for long work: a worker that reads it as a config waits for as long as the
test likes.
"""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from pipeloom.api.problems import ProblemError
from pipeloom.api.settings import Settings
from pipeloom.api.workers import tasks
from pipeloom.api.workers.pool import WorkerPool
from pipeloom.simulator import Scenario
from tests.api.load import mixed_round
from tests.api.replies import problem
from tests.api.serving import alive, awaited, eventually, resident_mib, serving

ENDLESS = {"model": "pipe.json"}
SLOW_TASKS = 'pipeloom_tasks{lane="slow"}'


def test_a_worker_past_the_time_limit_is_ended_and_replaced(tmp_path):
    async def check():
        pool = WorkerPool(Settings(workers=1, time_limit_s=1), tmp_path)
        first = await pool.run(os.getpid)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            await pool.run(partial(divmod, 1, 0))
        assert await pool.run(partial(print, "a task's output stays off the pipe")) is None
        assert await pool.run(os.getpid) == first
        with pytest.raises(ProblemError, match="time limit of 1 s"):
            await pool.run(partial(time.sleep, 600))
        assert not alive({first})
        with pytest.raises(ProblemError, match="killed"):
            await pool.run(partial(signal.raise_signal, signal.SIGKILL))
        last = await pool.run(os.getpid)
        await pool.close()
        assert not alive({last})

    awaited(check())


def test_a_file_in_the_data_folder_is_never_imported(tmp_path):
    async def check():
        (tmp_path / "simpy.py").write_text("raise SystemExit")
        pool = WorkerPool(Settings(), tmp_path)
        try:
            return await pool.run(partial(tasks.simulation, Scenario(pp=2), False))
        finally:
            await pool.close()

    assert json.loads(awaited(check()))["step_ms"] == 27


def test_searches_fill_their_own_queue_and_hold_up_nothing_else(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    flags = ("--workers", "1", "--queue-limit", "1")
    with ThreadPoolExecutor() as threads, serving(tmp_path, *flags) as server:
        client = server.client
        search = partial(client.post, "/v1/search?gpus=2", json=ENDLESS)

        with pytest.raises(httpx.ReadTimeout):
            search(timeout=0.3)
        eventually(lambda: server.metric(SLOW_TASKS) == 0)  # Its client disconnected.

        searches = [threads.submit(search) for _ in range(2)]
        eventually(lambda: server.metric(SLOW_TASKS) == 2)
        refused = search()
        problem(refused, 429, "busy")
        assert refused.headers["retry-after"] == "1"
        assert client.get("/healthz").status_code == 200
        assert client.post("/v1/simulate", json={"pp": 2}).json()["step_ms"] == 27

        workers = server.descendants()
        server.process.terminate()
        for each in searches:
            assert "stopping" in problem(each.result(), 429, "busy")["detail"]
        assert server.process.wait(60) == 0
        assert len(workers) == 2
        assert not alive(workers)


def test_sixteen_clients_see_no_error_and_the_server_does_not_grow(server):
    mixed_round(server.client, 100, seed=0)
    before_mib = resident_mib({server.process.pid})
    answers = mixed_round(server.client, 1000, seed=1)
    assert [answer.reply.text for answer in answers if answer.reply.is_error] == []
    assert resident_mib({server.process.pid}) < 1.1 * before_mib
    # Each client got the answer to its own question: 1F1B's closed form.
    for path, body, reply, _ in answers:
        if path in ("/v1/simulate", "/v1/timeline", "/v1/plans") and "costs" in (body or {}):
            jobs_ms = body["costs"]["forward_ms"] + 2
            step_ms = jobs_ms * (body["pp"] + body["micro_batches"] - 1)
            assert reply.json()["step_ms"] == pytest.approx(step_ms)
