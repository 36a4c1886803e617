"""A worker of the system that the environment names. Its argument is which of them it is."""

import gc
import sys
from importlib import import_module

from benchmarks.peers import seat

if __name__ == "__main__":
    if seat.mine().settings.get("pool") == "gevent":
        # Before anything that uses sockets or threads is imported, as `celery -P gevent` does.
        import_module("celery").maybe_patch_concurrency(["--pool=gevent"])
    system = seat.system()
    # This engine spares its collector what is loaded, so the others get that too. Memory is
    # compared with a Celery worker as it comes.
    if not seat.mine().settings.get("django"):
        gc.freeze()
    system.serve(int(sys.argv[1]))
