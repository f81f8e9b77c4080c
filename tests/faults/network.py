"""Hosts of the test's own: network namespaces on a bridge, with no way out."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from pathlib import Path

HUB = "10.99.0.1"
CLONE_NEWNET = 0x40000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._name, self._hosts = f"rollq-{secrets.token_hex(3)}", 0
        self._hub = self._add_namespace("hub")
        ip("-n", self._hub, "link", "add", "bridge", "type", "bridge")
        ip("-n", self._hub, "address", "add", f"{HUB}/24", "dev", "bridge")
        ip("-n", self._hub, "link", "set", "dev", "bridge", "up")

    def add_host(self, name):
        """Returns what to put before a command to run it there."""
        namespace, self._hosts = self._add_namespace(name), self._hosts + 1
        ip(
            "-n",
            self._hub,
            "link",
            "add",
            "name",
            name,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            namespace,
        )
        ip("-n", self._hub, "link", "set", "dev", name, "master", "bridge", "up")
        ip("-n", namespace, "address", "add", f"10.99.0.{self._hosts + 1}/24", "dev", "eth0")
        ip("-n", namespace, "link", "set", "dev", "eth0", "up")
        return ["ip", "netns", "exec", namespace]

    def connect(self, name, connected):
        """Off the bridge its packets vanish, and it is told nothing."""
        ip(
            "-n",
            self._hub,
            "link",
            "set",
            "dev",
            name,
            *(["master", "bridge"] if connected else ["nomaster"]),
        )

    def enter_hub(self):
        """Moves this thread, and whatever it starts from now on."""
        with Path(f"/run/netns/{self._hub}").open() as hub:
            _set_namespace(hub)

    def _add_namespace(self, name):
        ip("netns", "add", namespace := f"{self._name}-{name}")
        self.callback(ip, "netns", "delete", namespace)
        ip("-n", namespace, "link", "set", "dev", "lo", "up")
        return namespace


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
