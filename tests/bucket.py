"""One bucket of Cloud Storage's JSON API, in memory and on loopback.

The emulators on PyPI lack object generations, which TensorStore's atomic writes depend on.
"""

import contextlib
import email
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "research"


@contextlib.contextmanager
def served():
    """Gives the environment that points every client, and every search for credentials, at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.uploads = {}, {}
        server.numbers, server.lock = itertools.count(1), threading.Lock()
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            yield {
                "STORAGE_EMULATOR_HOST": f"http://{address}",
                "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
                "TENSORSTORE_GCS_BACKEND": "gcs",
                **{f"GCE_METADATA_{name}": address for name in ("HOST", "ROOT", "IP")},
                "NO_GCE_CHECK": "true",
                "FSSPEC_GCS_TOKEN": "anon",
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        url = urlsplit(self.path)
        self.query, self.sent = dict(parse_qsl(url.query)), {}
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, found, rest = url.path.partition(f"/storage/v1/b/{BUCKET}")
        with self.server.lock:
            status, content = self.route(rest.strip("/").split("/")) if found else (404, {})
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        kind = "octet-stream" if isinstance(content, bytes) else "json"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.sent |= {"Content-Length": len(content), "Content-Type": f"application/{kind}"}
        for name, value in self.sent.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass

    def route(self, steps):
        if "uploadType" in self.query:
            return self.upload()
        if len(steps) == 1:
            return 200, self.listing() if steps == ["o"] else {"name": BUCKET}
        name, objects = unquote(steps[1]), self.server.objects
        if refusal := self.unmet(name) or (404 if name not in objects else None):
            return refusal, b""
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        if steps[2:3] == ["moveTo"]:
            return self.put(unquote(steps[-1]), objects.pop(name)[1])
        if steps[2:3] == ["rewriteTo"]:
            return 200, {
                "done": True,
                "resource": self.put(unquote(steps[-1]), objects[name][1])[1],
            }
        return self.download(name) if self.query.get("alt") == "media" else (200, self.about(name))

    def unmet(self, name):
        generation = str(self.server.objects.get(name, [0])[0])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412
        return 304 if self.query.get("ifGenerationNotMatch") == generation != "0" else None

    def about(self, name):
        generation, data = self.server.objects[name]
        times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        numbers = {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **numbers, **times}

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(x for x in self.server.objects if x.startswith(prefix)):
            child, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and "delimiter" in self.query:
                folders.add(f"{prefix}{child}/")
            else:
                items.append(self.about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def download(self, name):
        generation, data = self.server.objects[name]
        self.sent["x-goog-generation"] = generation
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data
        first = int(asked[1]) if asked[1] else len(data) - int(asked[2])
        part = data[first : int(asked[2]) + 1 if asked[1] and asked[2] else None]
        self.sent["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
        return 206, part

    def upload(self):
        if "upload_id" in self.query:  # The tests' files all fit in one chunk.
            return self.put(self.server.uploads.pop(self.query["upload_id"]), self.body)
        if self.query["uploadType"] == "media":
            return self.put(self.query["name"], self.body)
        if self.query["uploadType"] == "resumable":
            number = str(next(self.server.numbers))
            self.server.uploads[number] = self.query.get("name") or json.loads(self.body)["name"]
            self.sent["Location"] = f"http://{self.headers['Host']}{self.path}&upload_id={number}"
            return 200, b""
        heading = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
        parts = email.message_from_bytes(heading + self.body).get_payload()
        about, data = (part.get_payload(decode=True) for part in parts)
        return self.put(json.loads(about)["name"], data)

    def put(self, name, data):
        if refusal := self.unmet(name):
            return refusal, b""
        self.server.objects[name] = (next(self.server.numbers), data)
        return 200, self.about(name)
