"""Downloads, from a server on loopback that breaks off as a slow public one does."""

import contextlib
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gtdp_jax.data_pipelines import downloads
from gtdp_jax.data_pipelines.dataset import DataError

CONTENT = np.random.default_rng(0).bytes(10 * 2**16)
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][6:-1]) if served.ranges else 0
            served.starts.append(start)
            limit = served.limits.pop(0) if served.limits else None
            if limit == 0:
                return self.send_error(503)
            self.send_response(206 if served.ranges else 200)
            self.send_header("Content-Length", len(CONTENT) - start)
            self.end_headers()
            self.wfile.write(CONTENT[start:][:limit])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_FIRST_PAUSE_SECONDS", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.starts, served.limits, served.ranges = [], [], True
        served.url = f"http://127.0.0.1:{served.server_port}/set.bin"
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.versions
@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_breaks_off_goes_on_and_shows_its_progress(ranges, server, tmp_path):
    server.limits, server.ranges, shown = [2**16, 0, 2**17], ranges, []

    def progress(title, total, start):
        return contextlib.nullcontext(lambda done: shown.append((done, total)))

    downloads.fetch(server.url, CHECKSUM, tmp_path, progress)
    assert (tmp_path / "set.bin").read_bytes() == CONTENT
    assert server.starts == ([0, 2**16, 2**16, 3 * 2**16] if ranges else [0] * 4)
    assert shown[-1] == (655, 655) and len(shown) >= 10


def test_a_later_command_goes_on_from_where_one_gave_up(server, tmp_path):
    server.limits = [2**17, 0, 0, 0, 0]
    with pytest.raises(DataError, match="Try again"):
        downloads.fetch(server.url, CHECKSUM, tmp_path)
    assert not (tmp_path / "set.bin").exists()
    downloads.fetch(server.url, CHECKSUM, tmp_path)
    assert server.starts[-1] == 2**17 and (tmp_path / "set.bin").read_bytes() == CONTENT


def test_a_file_that_many_want_is_downloaded_once(server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: downloads.fetch(server.url, CHECKSUM, tmp_path), range(4)))
    assert server.starts == [0]
