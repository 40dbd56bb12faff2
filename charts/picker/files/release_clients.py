"""Before the picker is stopped, has Envoy close each client connection after its next answer."""

import socket
import time

try:
    with socket.socket(socket.AF_UNIX) as admin:
        admin.settimeout(2)
        admin.connect("/run/envoy/admin")
        admin.sendall(b"POST /healthcheck/fail HTTP/1.1\r\nhost: envoy\r\n\r\n")
        admin.recv(1024)
finally:
    time.sleep(5)  # Until every node has seen this pod leave the Service.
