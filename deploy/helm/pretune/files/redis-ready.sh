#!/bin/sh
# redis-cli exits with 0 after an error reply, such as the one that Redis gives while it loads its data.
REDISCLI_AUTH=$(head -n 1 /etc/redis-passwords/fleet | tr -d '\r') \
    redis-cli -h 127.0.0.1 -p 6379 --user fleet ping | grep -x PONG
