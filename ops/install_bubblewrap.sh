#!/usr/bin/env bash
# Gets bubblewrap's bwrap if there is none. Usage: install_bubblewrap.sh VENV_BIN
set -uo pipefail
bin=$(cd "$1" && pwd)

has() { command -v "$1" >/dev/null; }
# rollq needs --size, which came with version 0.7.
is_recent() { [[ $("$1" --help 2>/dev/null) == *--size* ]]; }
found() { is_recent "$bin/bwrap" || is_recent bwrap; }

# First choice, as it needs no root.
from_conda_forge() {
    local prefix="$bin/../bubblewrap" tool
    for tool in micromamba mamba conda; do
        has "$tool" &&
            "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge bubblewrap &&
            ln -sf "$prefix/bin/bwrap" "$bin/bwrap" && return
    done
    return 1
}

from_the_system() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    if has apt-get; then $sudo apt-get update -qq && $sudo apt-get install -y -qq bubblewrap
    elif has dnf; then $sudo dnf install -y bubblewrap
    elif has pacman; then $sudo pacman -S --noconfirm bubblewrap
    fi
}

# Only Linux has the namespaces that it is made of.
[ "$(uname)" = Linux ] || exit 0
found && exit
echo "Installing bubblewrap."
from_conda_forge || from_the_system
found || echo "Could not install bubblewrap 0.7 or newer. Without it rollq runs no code that a model wrote: see docs/sandbox.md." >&2
