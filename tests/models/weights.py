"""Stand-ins for pretrained weights and for the Hub."""

import contextlib
import http.server
import threading
from unittest import mock

import huggingface_hub.constants
from safetensors.numpy import save_file

import fastconv as fc

SMALL = fc.models.mobilenet_v3_small


def write_random_weights(path):
    save_file(SMALL(seed=123, pretrained=False).state_dict(), path)
    return path


@contextlib.contextmanager
def serve_hub(cache_directory, content=b"", status=200):
    """Point the client at an empty cache and a local server of `content`. Yields the list of its requests' paths."""
    request_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            request_paths.append(self.path)
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", '"0123"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_ETAG_TIMEOUT": 30,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        try:
            with mock.patch.multiple(huggingface_hub.constants, **settings):
                yield request_paths
        finally:
            server.shutdown()
