#!/usr/bin/env bash
# Installs valkey-server, for the tests of replicas.
set -euo pipefail
# shellcheck source=tests/e2e/cache.sh
source "$(dirname "$0")/../../tests/e2e/cache.sh"

valkey=$(cached valkey conda_env valkey-server)
mkdir -p "$cache/bin"
ln -sf "$valkey/bin/valkey-server" "$cache/bin/"
