"""Programs written for RabbitMQ, with other libraries than pika."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_amqplib_retry_pipeline(broker):
    command = ["node", HERE / "pipeline.mjs", broker.url, broker.name("node")]
    report = json.loads(subprocess.check_output(command, timeout=60))
    endings = ["attempt 1", "attempt 2", "attempt 3", "parked"]
    assert report == {
        "results": {str(n): endings[n % 4] for n in range(300)},
        "returned": ["no.such.route"],
        "left": [0, 0, 75],
    }


@pytest.fixture
def celery(broker, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER", broker.url)
    monkeypatch.setenv("CELERY_QUEUE", broker.queue("celery"))
    command = [sys.executable, "-m", "celery", "-A", "celery_tasks", "worker", "--concurrency=1"]
    with subprocess.Popen(command, cwd=HERE) as worker:
        yield importlib.import_module("celery_tasks")
        worker.terminate()


def test_celery_worker_retries_schedules_and_answers_control_commands(celery):
    scheduled = celery.flaky.apply_async([0], countdown=600)
    results = [celery.flaky.delay(failures) for failures in range(4)]
    assert [result.get(timeout=60) for result in results[:3]] == [1, 2, 3]
    with pytest.raises(ValueError, match="not yet"):
        results[3].get(timeout=60)
    (waiting,) = celery.app.control.inspect(timeout=30, limit=1).scheduled().values()
    assert [task["request"]["id"] for task in waiting] == [scheduled.id]
    celery.app.close()
