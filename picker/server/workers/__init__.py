"""`picker serve --listen`: a supervisor, with Envoy and the workers as its children.

Start with supervisor.py. A worker (worker.py) is a whole picker, linked to the others as replicas
are. pool.py keeps them running, merging.py makes one page of theirs, and ports.py serves the
picker's own ports. succession.py and systemd.py restart it all with no connection lost.
"""

from picker.server.workers.supervisor import serve_with_workers
