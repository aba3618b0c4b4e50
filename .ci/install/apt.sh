#!/usr/bin/env bash
# Installs the Debian packages for the build, the other installers, and the tests that need them.
set -euo pipefail

packages=(build-essential curl unzip iproute2 libssl-dev chromium chromium-driver prometheus dpkg-dev man-db procps systemd
    nginx-light)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${packages[@]}"
fi
