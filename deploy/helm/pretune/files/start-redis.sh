#!/bin/sh
# Give each role its password, then become Redis. A password passes only through pipes and the shell's own printf, so
# it is in no process's arguments.
set -eu
umask 077
cat /etc/redis/users.acl >/tmp/users.acl
for role in admin fleet runtime producer; do
    # Nobody can log in as a producer until that role is given a password.
    [ $role != producer ] || [ -e /etc/redis-passwords/producer ] || continue
    password=$(head -n 1 "/etc/redis-passwords/$role" | tr -d '\r')
    if [ -z "$password" ]; then
        echo "The password of the role $role is missing or empty" >&2
        exit 1
    fi
    hash=$(printf %s "$password" | sha256sum | cut -d ' ' -f 1)
    sed -i "/^user $role /s/\$/ #$hash/" /tmp/users.acl
done
exec redis-server /etc/redis/redis.conf "$@"
