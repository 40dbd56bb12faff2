"""A blocking HTTP client that changes nothing on the way."""

import http.client
import json
import uuid


def send(port, path, body=None, headers=None, method=None):
    """Returns the response with its body unread."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    headers = {"content-type": "application/json", "connection": "close", **(headers or {})}
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return connection.getresponse()


def routed(picker, path, body=None, headers=None):
    """Sends a request through Envoy. Returns the response's body and the decision's record."""
    request_id = str(uuid.uuid4())
    with send(picker.port, path, body, {"x-request-id": request_id, **(headers or {})}) as response:
        answer = response.read()
    record = picker.decision(request_id)
    assert record["status"] == response.status
    return answer, record
