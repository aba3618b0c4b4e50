#!/usr/bin/env bash
# Installs an API server with its store and client, for the tests of discovery.
set -euo pipefail
# shellcheck source=tests/e2e/cache.sh
source "$(dirname "$0")/../../tests/e2e/cache.sh"

kubernetes=$(cached kubernetes conda_env kubernetes-server kubernetes-client etcd)
mkdir -p "$cache/bin"
ln -sf "$kubernetes"/bin/{etcd,kube-apiserver,kubectl} "$cache/bin/"
