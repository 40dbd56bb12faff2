#!/bin/sh
# Puts the programs that the Kubernetes, Compose and workflow tests run into .tools/, unless they are
# there or on PATH.
set -eu

tools="$(cd "$(dirname "$0")/../.." && pwd)/.tools"
missing=""

need() { # PACKAGE PROGRAM...
    package=$1
    shift
    for program in "$@"; do
        if [ ! -x "$tools/bin/$program" ] && ! command -v "$program" >/dev/null; then
            missing="$missing $package"
            return
        fi
    done
}

need kubernetes-server=1.34.3 kube-apiserver
need kubernetes-client=1.34.3 kubectl
need kubernetes-helm helm
need etcd etcd
need actionlint actionlint
need docker-compose docker-compose

[ -n "$missing" ] || exit 0
if ! command -v micromamba >/dev/null; then
    echo "Some tests need$missing. Put them on PATH, or install micromamba to have" \
        "them taken from conda-forge." >&2
    # Outside CI those tests are skipped, and the rest still run.
    [ -z "${CI:-}" ] && exit 0 || exit 1
fi

echo "Installing$missing into $tools"
action=create
[ ! -d "$tools/conda-meta" ] || action=install
# shellcheck disable=SC2086
micromamba $action --yes --quiet --prefix "$tools" --override-channels --channel conda-forge $missing
