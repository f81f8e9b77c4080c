#!/usr/bin/env bash
# Gets a redis-server if there is none. Usage: install_redis.sh VENV_BIN
set -uo pipefail
bin=$(cd "$1" && pwd)

has() { command -v "$1" >/dev/null; }
found() { has redis-server || has valkey-server || [ -x "$bin/redis-server" ]; }

# First choice, as it needs no root and starts no system service.
from_conda_forge() {
    local prefix="$bin/../redis" tool
    for tool in micromamba mamba conda; do
        has "$tool" &&
            "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge redis-server &&
            ln -sf "$prefix/bin/redis-server" "$bin/redis-server" && return
    done
    return 1
}

from_the_system() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    if has brew; then brew install redis
    elif has apt-get; then $sudo apt-get update -qq && $sudo apt-get install -y -qq redis-server
    elif has dnf; then $sudo dnf install -y valkey || $sudo dnf install -y redis
    elif has pacman; then $sudo pacman -S --noconfirm valkey
    fi
}

found && exit
echo "Installing redis-server."
from_conda_forge || from_the_system
found || echo "Could not install redis-server. Without it rollq runs inline, and its tests fail." >&2
