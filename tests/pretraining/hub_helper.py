"""A Hub on the loopback address, which keeps every byte that it is sent."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, answer):
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.reply({"id": "me/text", "sha": self.server.revision})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.received += body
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

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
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
