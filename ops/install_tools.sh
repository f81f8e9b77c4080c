#!/usr/bin/env bash
# Gets the programs that the tests need from conda-forge. Usage: install_tools.sh FOLDER PACKAGE...
set -uo pipefail
folder=$1
shift

for tool in micromamba mamba conda; do
    command -v "$tool" >/dev/null &&
        "$tool" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@" &&
        # Valkey brings links under Redis's names, which would hide the real Redis from the tests.
        find "$folder/bin" -name 'redis-*' -lname 'valkey-*' -delete &&
        exit
done
echo "Could not install $*. Install micromamba, and try again." >&2
exit 1
