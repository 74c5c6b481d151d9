#!/usr/bin/env bash
# Put the named programs on .venv/bin, unless PATH has them. With --optional, try all, and carry on without any.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
venv=$PWD/.venv
PATH=$venv/bin:$PATH

# A program, its package in conda-forge, and its package in Debian. Debian's are unpacked into .venv, which needs no
# root and starts no service, but for those marked with !, which work only when installed.
PROGRAMS='
redis-server    redis-server       redis-server
redis-cli       redis-server       redis-tools
openssl         openssl            openssl
helm            kubernetes-helm    -
docker-compose  docker-compose     -
kube-apiserver  kubernetes-server  -
etcd            etcd               etcd-server
promtool        -                  prometheus
chromium        -                  !chromium
'

present() {
    command -v "$1" >/dev/null || return
    # The ACL roles need Redis 7.
    [[ $1 != redis-server ]] || ! redis-server --version | grep -q ' v=[1-6]\.'
}

from_conda() {
    local program=$1 package=$2 prefix=$venv/programs/$2 conda
    conda=$(type -P micromamba mamba conda | head -n 1)
    [[ $package != - && -n $conda ]] || return
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package" || return
    [[ -x $prefix/bin/$program ]] && ln -sf "$prefix/bin/$program" "$venv/bin/"
}

from_debian() {
    local program=$1 package=$2
    [[ $package != - ]] && command -v apt-get || return
    if [[ $package == '!'* ]]; then
        [[ $EUID == 0 ]] && apt-get update &&
            DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${package#!}"
        return
    fi
    local root=$venv/programs/debian-$package state=$venv/programs/apt
    local apt=(apt-get -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o "Dir::Cache::Archives=$root/debs")
    apt+=(-o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$state/lists/partial" "$root/debs/partial"
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$package" || return
    for archive in "$root"/debs/*.deb; do dpkg-deb --extract "$archive" "$root" || return; done
    rm -r "$root/debs"
    [[ -x $root/usr/bin/$program ]] || return
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
        "$root/usr/lib/$(uname -m)-linux-gnu" "$root/usr/bin/$program" >"$venv/bin/$program"
    chmod +x "$venv/bin/$program"
}

mkdir -p "$venv/bin" "$venv/programs"
log=$venv/programs/log
status=0
while read -r program conda debian; do
    [[ -n $program && ($1 == --optional || " $* " == *" $program "*) ]] || continue
    present "$program" && continue
    echo "Installing $program"
    { from_conda "$program" "$conda" || from_debian "$program" "$debian"; } </dev/null &>>"$log" && continue
    echo "Could not install $program (conda-forge: $conda; Debian: ${debian#!}). See $log" >&2
    [[ $1 == --optional ]] || status=1
done <<<"$PROGRAMS"
exit $status
