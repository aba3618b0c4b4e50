#!/usr/bin/env bash
# Installs what the test of the Debian package needs.
set -euo pipefail

packages=(dpkg-dev man-db procps systemd)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${packages[@]}"
fi
