#!/usr/bin/env bash
# Gets the browser in which a test opens MLflow, if there is none.
set -euo pipefail

for browser in chromium chromium-browser google-chrome; do
    command -v "$browser" >/dev/null && exit
done
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
$sudo apt-get install --yes -qq chromium
