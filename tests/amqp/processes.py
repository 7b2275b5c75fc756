"""The walq binary and a scratch RabbitMQ, as processes that a test starts and stops."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent
BINARY = os.environ.get("WALQ", HERE / "../../target/debug/walq")


def until(probe, patience=30):
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def free_port():
    """A port that nothing listens on, below the range that outgoing connections draw from."""
    for port in range(5700, 6000):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port
    raise AssertionError("no free port")


class Walq:
    """One store, and the commands run on it."""

    def __init__(self, directory):
        self.directory = directory
        self.log = directory / "stderr"
        self._command = [BINARY, "--store", directory / "store"]
        self._processes = []

    def run(self, *arguments, stdin=None, check=True):
        done = subprocess.run(
            [*self._command, *arguments], input=stdin, capture_output=True, text=True, check=False
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def records(self, *arguments):
        return [json.loads(line) for line in self.run(*arguments, "--json").stdout.splitlines()]

    def stats(self, queue):
        return self.records("stats", queue)[0]

    def spawn(self, *arguments, **environment):
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [*self._command, *arguments],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                # SIGXFSZ stays ignored, so that a limit on file size makes writes fail.
                restore_signals=False,
                env=os.environ | environment,
            )
        self._processes.append(process)
        return process

    def serve(self, *flags):
        """Starts `walq serve` as `self.server`, and returns the URL for guest."""
        self.server = self.spawn("serve", "--amqp", "127.0.0.1:0", *flags)

        def listening():
            assert self.server.poll() is None, self.log.read_text()
            return re.search(r"listening at (amqps?)://127.0.0.1:(\d+)\n", self.log.read_text())

        scheme, port = until(listening).groups()
        self.port = int(port)
        return f"{scheme}://guest:guest@127.0.0.1:{port}/%2F"

    def kill(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        self._processes.clear()


class Rabbit:
    """A RabbitMQ node from the conda environment that RABBITMQ_PREFIX names."""

    def __init__(self, directory):
        self._directory = directory
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"

    def _script(self, verb):
        command = [HERE / "rabbitmq.sh", verb, os.environ["RABBITMQ_PREFIX"], self._directory]
        subprocess.run(command, env=os.environ | {"AMQP_PORT": str(self.port)}, check=True)

    def start(self):
        self._script("start")

    def stop(self):
        self._script("stop")

    def pid(self):
        return int((self._directory / "broker.pid").read_text())

    def signal(self, number):
        os.kill(self.pid(), number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.stop()
