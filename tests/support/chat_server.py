"""A chat-completions endpoint on loopback, which misbehaves as it is told to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def score_of(text):
    return len(text) % 11


class ChatServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.faults = [], []  # A fault is a status, "drop", "hang", "html" or a reply's text.
        self.under_way = self.most_at_once = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def handle_error(self, *_):
        """A client that has given up on a request is no error."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, text, kind="application/json"):
        self.send_response(status)
        for name, value in {
            "Content-Type": kind,
            "Content-Length": len(text.encode()),
            "Retry-After": 3,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body | {"authorization": self.headers["Authorization"]})
            fault = server.faults.pop(0) if server.faults else None
            server.under_way += 1
            server.most_at_once = max(server.most_at_once, server.under_way)
        threading.Event().wait(5 if fault == "hang" else 0.02)
        with server.lock:
            server.under_way -= 1
        if isinstance(fault, int):  # Real endpoints do quote the key.
            self.send(fault, json.dumps({"error": {"message": f"No good: {self.headers['Authorization']}"}}))
        elif fault == "html":
            self.send(200, "<html>Please sign in</html>", "text/html")
        elif fault not in ("drop", "hang"):
            data = json.loads(body["messages"][1]["content"])
            scores = (
                {"scores": list(map(score_of, data["completions"]))}
                if "completions" in data
                else {"score": score_of(data["completion"])}
            )
            message = {
                "role": "assistant",
                "content": json.dumps({"reason": "Fine.", **scores}) if fault is None else fault,
            }
            usage = {"prompt_tokens": 100, "completion_tokens": 7}
            self.send(
                200, json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})
            )
