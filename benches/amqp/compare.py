#!/usr/bin/env python3
"""Measures `walq serve` beside a RabbitMQ quorum queue in one run, and prints a Markdown table.

Each broker starts on an empty directory under target/, idles, is warmed up, and then carries
256 B persistent messages from one confirming publisher to one acking consumer. A figure is the
median of three runs. CPU and memory are those of the broker's process. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target"
os.environ["WALQ"] = str(TARGET / "release/walq")
os.environ.setdefault("RABBITMQ_PREFIX", str(TARGET / "rabbitmq"))
sys.path.append(str(ROOT / "tests/amqp"))
from processes import Rabbit, Walq

# Publishes in flight, and the messages in one run.
WORKLOADS = {1: 6_000, 256: 200_000}
RUNS = 3


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def load(port: int, in_flight: int, messages: int) -> float:
    command = [
        TARGET / "release/examples/load",
        f"127.0.0.1:{port}",
        f"{in_flight}",
        f"{messages}",
    ]
    return float(subprocess.check_output(command))


def measure(pid: int, port: int) -> dict[str, float]:
    time.sleep(3)
    figures = {"Idle memory, MiB": resident_mib(pid)}
    load(port, 256, WORKLOADS[256])
    for in_flight, messages in WORKLOADS.items():
        rates, costs = [], []
        for _ in range(RUNS):
            before = cpu_seconds(pid)
            rates.append(load(port, in_flight, messages))
            costs.append((cpu_seconds(pid) - before) / messages * 1e6)
        figures[f"Messages a second, {in_flight} in flight"] = statistics.median(rates)
        figures[f"CPU µs a message, {in_flight} in flight"] = statistics.median(costs)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-build", action="store_true", help="use the binaries as they are"
    )
    if not parser.parse_args().no_build:
        for target in (["-p", "walq-cli"], ["-p", "walq-amqp", "--example", "load"]):
            subprocess.run(
                ["cargo", "build", "--release", *target], cwd=ROOT, check=True
            )

    with tempfile.TemporaryDirectory(dir=TARGET) as directory:
        walq, rabbit = Walq(Path(directory)), Rabbit(Path(directory) / "rabbitmq")
        try:
            walq.serve()
            ours = measure(walq.server.pid, walq.port)
            walq.kill()
            rabbit.start()
            theirs = measure(rabbit.pid(), rabbit.port)
        finally:
            walq.kill()
            rabbit.stop()

    print("| | walq | RabbitMQ | Ratio |\n|---|---|---|---|")
    for name, figure in ours.items():
        print(
            f"| {name} | {figure:,.1f} | {theirs[name]:,.1f} | {figure / theirs[name]:.2f} |"
        )


if __name__ == "__main__":
    main()
