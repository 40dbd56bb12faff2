"""Runs in a pod: streams answers over kept-alive connections, with no retry, until /tmp/stop."""

import collections
import http.client
import json
import os
import sys
import threading
import time

CLIENTS = 4
LIMIT_S = 1800


def keep_asking(number, model, outcomes):
    connection = connect()
    prompt = f"client {number}: " + "tell me more about prefix caches. " * 40
    body = json.dumps({"model": model, "prompt": prompt, "max_tokens": 32, "stream": True})
    deadline = time.monotonic() + LIMIT_S
    while time.monotonic() < deadline and not os.path.exists("/tmp/stop"):
        try:
            connection.request(
                "POST", "/v1/completions", body, {"content-type": "application/json"}
            )
            response = connection.getresponse()
            whole = response.read().rstrip().endswith(b"[DONE]")
            outcomes.append("ok" if whole else f"{response.status}, cut short")
        except (OSError, http.client.HTTPException) as error:
            outcomes.append(type(error).__name__)
            connection.close()
        time.sleep(0.1)


def connect():
    return http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]), timeout=120)


def main():
    connection = connect()
    connection.request("GET", "/v1/models")
    model = json.load(connection.getresponse())["data"][0]["id"]
    connection.close()
    outcomes = []
    threads = [
        threading.Thread(target=keep_asking, args=(number, model, outcomes))
        for number in range(CLIENTS)
    ]
    for thread in threads:
        thread.start()
    print("started")
    for thread in threads:
        thread.join()
    print(json.dumps(collections.Counter(outcomes)))


if __name__ == "__main__":
    main()
