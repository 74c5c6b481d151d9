#!/usr/bin/env bash
# A whole fleet in small: a Redis, a queue of jobs, and a worker that empties it. With no GPU it uses the cpu target.
set -euo pipefail

folder=$(mktemp -d /tmp/pretune-demo.XXXXXX)
redis-server --port 0 --unixsocket "$folder/redis.sock" --dir "$folder" --save '' --logfile redis.log &
redis=$!
trap 'kill $redis; wait $redis; rm -r "$folder"' EXIT
until [[ -S $folder/redis.sock ]]; do
    kill -0 $redis
    sleep 0.1
done
export PRETUNE_URL=unix://$folder/redis.sock PRETUNE_BROKER_URL=

show() {
    echo "\$ $*"
    "$@"
}

device=0
pretune target > /dev/null || device=cpu
show pretune target --register --device $device
show pretune submit demo
show pretune worker --until-empty --device $device
show pretune tune demo --device $device
