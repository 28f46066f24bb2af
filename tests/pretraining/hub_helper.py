"""Hubs on the loopback address: one keeps every byte that it is sent, and one serves a dataset."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, answer, status=200, **headers):
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        self.reply({"id": "me/text", "sha": self.server.revision}, self.server.login_status)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.received += body
        if hub.login_status != 200:
            return self.reply({"error": "Who are you?"}, hub.login_status)
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": each["path"], **plain} for each in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.commits.append({each["path"]: base64.b64decode(each["content"]) for each in files})
            hub.received += b"".join(hub.commits[-1].values())
            return self.reply({"commitUrl": f"{hub.url}/me/model/commit/{hub.revision}", "commitOid": hub.revision})
        self.reply({"url": f"{hub.url}/me/model"})


class MockHub(ThreadingHTTPServer):
    """`commits` has each commit's files by name. `received` has all bodies and files, but not the headers."""

    login_status = 200

    def __init__(self, handler=_Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.received, self.commits, self.revision = (
            f"http://127.0.0.1:{self.server_port}",
            b"",
            [],
            "a" * 40,
        )

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    @property
    def files(self):
        return {name: content for commit in self.commits for name, content in commit.items()}


class _DatasetHandler(_Handler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        asked = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        listing = [{"type": "file", "path": name, "size": len(each), "oid": "1"} for name, each in hub.data.items()]
        if "/resolve/" in path and (content := hub.data.get(path.rpartition("/")[2])):
            first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content)}")))
            if hub.failures:
                hub.failures -= 1
                return self.reply(b"", hub.status) if hub.status else None
            status = 206 if "Range" in self.headers else 200
            return self.reply(content[first : last + 1], status, ETag='"1"', X_Repo_Commit=hub.revision)
        if "/paths-info/" in path:
            return self.reply([each for each in listing if each["path"] in asked])
        if re.search(r"/tree/\w+$", path):
            return self.reply(listing)
        if re.fullmatch(r"/api/datasets/me/text(/revision/\w+)?", path):
            files = [{"rfilename": name} for name in hub.data]
            return self.reply({"id": "me/text", "sha": hub.revision, "siblings": files})
        self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.revision)

    do_HEAD = do_POST = do_GET


class DatasetHub(MockHub):
    """Serves `data` as me/text. The next `failures` reads get `status`, or no answer."""

    def __init__(self, data):
        super().__init__(_DatasetHandler)
        self.data, self.failures, self.status = data, 0, None
