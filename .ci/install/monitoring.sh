#!/usr/bin/env bash
# Installs what the tests of the live page and the metrics need.
set -euo pipefail

packages=(chromium chromium-driver prometheus)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${packages[@]}"
fi
