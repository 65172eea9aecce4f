"""An S3 server on loopback, behind a relay that can cut it off. It is SeaweedFS if `weed` is on the PATH."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress

import httpx


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _command(folder, port):
    if not shutil.which("weed"):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = [f"-{name}={free}" for name, free in zip([*names, "s3.port.grpc"], free_ports(7), strict=True)]
    return [
        *(
            "weed",
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ),
        *(
            "-master.volumeSizeLimitMB=512",
            "-volume.max=100",
            "-s3",
            f"-s3.port={port}",
            "-s3.port.iceberg=0",
        ),
        *ports,
    ]


class Relay:
    """Passes connections on to a port, unless `is_down`. `requests` has the first line of each request."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down, self.requests = False, []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                for ends in ((client, server), (server, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target):
        with suppress(OSError):
            while (data := source.recv(2**20)) and not self.is_down:
                if data.startswith((b"GET /", b"PUT /", b"DELETE /")):
                    self.requests.append(data.partition(b" HTTP/")[0].decode())
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()


class S3:
    def __init__(self, port):
        self.direct, self.relay = f"http://127.0.0.1:{port}", Relay(port)
        self.environment = {
            "AWS_ENDPOINT_URL": self.relay.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def store(self):
        """The bucket, read past the relay and past grpo-flow."""
        from obstore.store import S3Store

        keys = {"access_key_id": "test", "secret_access_key": "test-secret", "region": "us-east-1"}
        return S3Store("runs", endpoint=self.direct, client_options={"allow_http": True}, **keys)

    def new_folder(self):
        return f"s3://runs/{uuid.uuid4().hex[:8]}"

    def objects(self, url):
        """The ETag of each object below an address, by its relative name."""
        prefix = url.removeprefix("s3://runs/")
        return {each["path"][len(prefix) + 1 :]: each["e_tag"] for each in self.store.list(prefix).collect()}

    def put(self, url, content):
        self.store.put(url.removeprefix("s3://runs/"), content)

    def copy(self, url, folder):
        """As `aws s3 sync` would."""
        store, prefix = self.store, url.removeprefix("s3://runs/")
        for name in self.objects(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(bytes(store.get(f"{prefix}/{name}").bytes()))
        return folder


def _has_bucket(server):
    with suppress(Exception):
        server.store.put("ready", b"It must be large enough to need a volume." * 100)
        return True
    with suppress(httpx.HTTPError):
        if shutil.which("weed"):
            signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "test:test-secret", "--noproxy", "*"]
            subprocess.run(["curl", "-so", os.devnull, "-XPUT", *signed, f"{server.direct}/runs"])
        else:
            httpx.put(f"{server.direct}/runs", trust_env=False)
    return False


@contextmanager
def s3_server(folder):
    """Yields a server that has the bucket `runs`."""
    (port,) = free_ports(1)
    server = S3(port)
    with (folder / "server.log").open("w") as log:
        environment = os.environ | server.environment
        process = subprocess.Popen(
            _command(folder, port), stdout=log, stderr=log, env=environment, cwd=folder
        )
    try:
        deadline = time.monotonic() + 120
        while not _has_bucket(server):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.3)
        yield server
    finally:
        process.kill()
        process.wait()
