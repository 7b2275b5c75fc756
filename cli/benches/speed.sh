#!/bin/bash
# Times the command line, directly and through the socket, on messages of 256 B.
# Usage, after `cargo build --release -p walq-cli`: cli/benches/speed.sh [MESSAGES]
set -euo pipefail

messages=${1:-1000000}
target=$(realpath "${CARGO_TARGET_DIR:-target}")
PATH=$target/release:$PATH
scratch=$(mktemp -d -p "$target")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
head -c $((messages * 192)) /dev/urandom | base64 -w 256 >lines

# Runs a command, with its output to a file, and prints the microseconds that it took.
micros() {
    local output=$1 start
    shift
    sync
    start=$(date +%s%N)
    "$@" >"$output"
    echo $((($(date +%s%N) - start) / 1000))
}
rate() { printf '%-7s %-16s %5dk messages/s\n' "$way" "$1" $((messages * 1000 / $(micros "${@:2}"))); }
hundred() { for _ in {1..100}; do "$@"; done; }
latency() { printf '%-7s %-16s %6d µs a command\n' "$way" "$1" $(($(micros out hundred walq "$@" -s small) / 100)); }

for way in direct socket; do
    for store in small source copy; do
        walq declare jobs -s $store
        if [ $way = socket ]; then
            # It holds and serves the store until its input is closed.
            exec {input}> >(walq enqueue idle --lines -s $store)
            inputs+=("$input")
            until [ -S $store/admin.sock ]; do sleep 0.01; done
        fi
    done
    latency enqueue jobs hello
    latency stats
    rate 'enqueue --lines' out walq enqueue jobs --lines -s source <lines
    rate export exported walq export -s source
    rate import out walq import exported -s copy
    [ "$(cat out)" = "$messages" ]
    for input in "${inputs[@]}"; do exec {input}>&-; done
    wait
    rm -r small source copy
done
