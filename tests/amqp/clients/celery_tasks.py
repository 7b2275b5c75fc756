"""A Celery application as it would be written for RabbitMQ."""

import os

from celery import Celery, Task

app = Celery("celery_tasks", broker=os.environ["CELERY_BROKER"], backend="rpc://")
app.conf.task_default_queue = os.environ["CELERY_QUEUE"]
app.conf.task_acks_late = True
app.conf.broker_transport_options = {"confirm_publish": True}


@app.task(bind=True, max_retries=2, default_retry_delay=0.1)
def flaky(task: Task, failures: int) -> int:
    """Fails `failures` times, then returns how many attempts it took."""
    if task.request.retries < failures:
        raise task.retry(exc=ValueError("not yet"))
    return task.request.retries + 1
