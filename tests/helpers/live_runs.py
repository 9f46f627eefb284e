"""`opwatch serve` on a thread of the test."""

import threading
from contextlib import closing, contextmanager

from opwatch.analysis.live.server import LivePage, Server


@contextmanager
def served(run_dir):
    with closing(LivePage(str(run_dir))) as live, Server(live, 0) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
