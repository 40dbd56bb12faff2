"""Runs in a pod: streams chats over kept-alive connections, with no retry.

Arguments: HOST:PORT, the number of clients, and the chats of each. /tmp/stop ends them early.
"""

import collections
import http.client
import json
import os
import random
import sys
import threading
import time

TURNS = 5
LIMIT_S = 1800
WORDS = ["cache", "pod", "route", "block", "token", "queue", "model", "load", "the", "of", "why"]


def chat(connection, model, outcomes):
    def text(words):
        return " ".join(random.choices(WORDS, k=words))

    messages = [{"role": "system", "content": text(150)}]
    for _ in range(TURNS):
        messages.append({"role": "user", "content": text(50)})
        body = json.dumps({"model": model, "messages": messages, "max_tokens": 4, "stream": True})
        try:
            connection.request(
                "POST", "/v1/chat/completions", body, {"content-type": "application/json"}
            )
            response = connection.getresponse()
            events = [
                line[5:] for line in response.read().splitlines() if line.startswith(b"data:")
            ]
            whole = events[-1:] == [b" [DONE]"]
            outcomes.append("ok" if whole else f"{response.status}, cut short")
            choices = [choice for each in events[:-1] for choice in json.loads(each)["choices"]]
            answer = "".join(choice["delta"].get("content") or "" for choice in choices)
            messages.append({"role": "assistant", "content": answer})
        except (OSError, http.client.HTTPException) as error:
            outcomes.append(type(error).__name__)
            connection.close()
        time.sleep(0.2)


def keep_chatting(model, outcomes):
    connection, deadline = connect(), time.monotonic() + LIMIT_S
    for _ in range(int(sys.argv[3])):
        if time.monotonic() > deadline or os.path.exists("/tmp/stop"):
            return
        chat(connection, model, outcomes)


def connect():
    return http.client.HTTPConnection(sys.argv[1], timeout=120)


def main():
    connection = connect()
    connection.request("GET", "/v1/models")
    model = json.load(connection.getresponse())["data"][0]["id"]
    connection.close()
    outcomes = []
    threads = [
        threading.Thread(target=keep_chatting, args=(model, outcomes))
        for _ in range(int(sys.argv[2]))
    ]
    for thread in threads:
        thread.start()
    print("started")
    for thread in threads:
        thread.join()
    print(json.dumps(collections.Counter(outcomes)))


if __name__ == "__main__":
    main()
