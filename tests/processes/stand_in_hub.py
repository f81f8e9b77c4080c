"""A stand-in for the Hugging Face hub on loopback, with the calls that a push makes."""

import base64
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.processes.loopback_server import LoopbackServer

USER = "tester"
TOKEN = "hf_dummy_that_may_write"
READ_ONLY_TOKEN = "hf_dummy_that_may_read"
COMMIT = "0" * 40


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


class StandInHub(LoopbackServer):
    """Keeps `repos` in memory, and takes every file in the commit itself.

    `failures` has the status to answer with, by a part of a request's path.
    """

    def __init__(self):
        super().__init__(_Handler)
        self.repos = {}
        self.failures = {}

    def answer(self, path, token, body):
        for part, status in self.failures.items():
            if part in path:
                return status, {"error": "Failing as told"}
        if path == "/api/validate-yaml":
            return 200, {}
        if token not in (TOKEN, READ_ONLY_TOKEN):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/repos/create":
            return self._create(token, json.loads(body))
        found = re.fullmatch(r"/api/models/([^/]+(?:/[^/]+)?)/?([^/]*).*", path)
        name, action = found.groups()
        repo = self.repos.get(name)
        if repo is None:
            return 404, {"error": "Repository not found"}
        if not action:
            return 200, {"id": name, "private": repo.private, "sha": COMMIT}
        if action == "tree":
            return 200, [
                {"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in repo.files
            ]
        if not _may_write(token, name):
            return 403, {"error": "You have read access but not write access"}
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | modes for file in json.loads(body)["files"]]}
        if action == "commit":
            _commit(repo, body)
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}

    def _create(self, token, fields):
        name = f"{fields['organization'] or USER}/{fields['name']}"
        answer = {"url": f"{self.url}/{name}"}
        if not _may_write(token, name):
            return 403, {"error": "You don't have the rights to create a model here"}
        if name in self.repos:
            return 409, answer | {"error": "You already created this model repo"}
        self.repos[name] = Repo(fields.get("private") or fields.get("visibility") == "private")
        return 200, answer


def _may_write(token, name):
    return token == TOKEN and name.startswith(f"{USER}/")


def _commit(repo, body):
    for line in map(json.loads, body.splitlines()):
        value = line["value"]
        if line["key"] == "file":
            repo.files[value["path"]] = base64.b64decode(value["content"])
        elif line["key"] == "deletedFile":
            del repo.files[value["path"]]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.path.partition("?")[0], token, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *unused):
        pass
