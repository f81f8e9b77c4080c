#!/usr/bin/env bash
# Gets SeaweedFS, the S3 server of the tests, from conda-forge. Usage: install_seaweedfs.sh VENV_BIN
set -uo pipefail
bin=$(cd "$1" && pwd)
prefix="$bin/../seaweedfs"

{ command -v weed >/dev/null || [ -x "$bin/weed" ]; } && exit
for tool in micromamba mamba conda; do
    command -v "$tool" >/dev/null &&
        "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge seaweedfs &&
        ln -sf "$prefix/bin/weed" "$bin/weed" && exit
done
echo "Could not install SeaweedFS. Install micromamba, or put its \`weed\` on PATH." >&2
exit 1
