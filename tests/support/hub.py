"""A stand-in for the Hugging Face hub, on the loopback address."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

TOKEN = "secret"


class Hub(ThreadingHTTPServer):
    """A repository whose name starts with `private/` needs TOKEN."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.fetched = {}, {}, []

    def commit(self, repository, files, branch="main"):
        files = self.commits.get(self.refs.get((repository, branch)), {}) | files
        sha = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[sha] = files
        self.refs[repository, branch] = self.refs[repository, sha] = sha
        return sha


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        repository, what, revision, name = re.fullmatch(pattern, path).groups()
        is_locked = repository.startswith("private/") and TOKEN not in str(self.headers)
        if is_locked or (repository, "main") not in hub.refs:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        if (sha := hub.refs.get((repository, revision or "main"))) is None:
            return self.answer({}, 404, X_Error_Code="RevisionNotFound")
        files = hub.commits[sha]
        tags = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if what == "tree":
            listed = (each for each in files if each.startswith(name))
            sizes = ({"path": n, "size": len(files[n]), "oid": tags[n]} for n in listed)
            return self.answer([each | {"type": "file"} for each in sizes])
        if what != "resolve":
            siblings = [{"rfilename": each} for each in files]
            return self.answer({"id": repository, "sha": sha, "siblings": siblings})
        if name not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        hub.fetched += [name] * (self.command == "GET")
        self.answer(files[name], ETag=f'"{tags[name]}"', X_Repo_Commit=sha)

    do_HEAD = do_GET

    def do_POST(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        lines = list(
            map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines())
        )
        if path == "/api/repos/create":
            hub.commit(repository := "{organization}/{name}".format(**lines[0]), {})
            return self.answer({"url": f"{hub.address}/{repository}"})
        if path == "/api/validate-yaml":
            return self.answer({})
        repository, what, branch = re.fullmatch("/api/models/(.+)/(.+)/(.+)", path).groups()
        if what == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [each | modes for each in lines[0]["files"]]})
        added = (line["value"] for line in lines if line["key"] == "file")
        sha = hub.commit(
            repository, {f["path"]: base64.b64decode(f["content"]) for f in added}, branch
        )
        self.answer({"commitUrl": f"{hub.address}/{repository}/commit/{sha}", "commitOid": sha})


def aim_at(address, cache, monkeypatch):
    """Points every client of the hub at an address, with an empty cache."""
    usual = constants.ENDPOINT
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    # Some clients were made when their modules were imported, and some outlive the test.
    endpoint = property(lambda _: address, lambda client, _: vars(client).update(endpoint=usual))
    monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    assert huggingface_hub.hf_hub_url("a/b", "config.json").startswith(address)
    huggingface_hub.close_session()  # The client reads the proxy settings when it is made.


@contextlib.contextmanager
def serving(cache, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        aim_at(hub.address, cache, monkeypatch)
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
