"""Header and metadata names of the endpoint-picker protocol."""

from collections.abc import Mapping, Sequence

from picker.engines import STEERING_HEADERS

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# The gRPC method to which the script in our own Envoy sends its reports.
REPORT_PATH = "/picker.Reports/Take"
# The health name that our own Envoy checks. While it fails, requests go on without the picker.
OWN_ENVOY_HEALTH = "picks"

LB_NAMESPACE = "envoy.lb"
DESTINATION = "x-gateway-destination-endpoint"
SERVED = "x-gateway-destination-endpoint-served"
SUBSET_NAMESPACE = "envoy.lb.subset_hint"
SUBSET = "x-gateway-destination-endpoint-subset"
FILTER_NAMESPACE = "envoy.filters.http.ext_proc"
UPSTREAM_ADDRESS = "upstream.address"
# Our own Envoy shows itself by the name of its route, which no client can set.
ROUTE_NAME = "xds.route_name"
FAIL_OPEN_ROUTE = "picker.inference"  # Without a pick, Envoy chooses a pod by itself.
FAIL_CLOSED_ROUTE = "picker.isolated"  # Without a pick, Envoy answers 503.
OWN_NAMESPACE = "picker"
ATTEMPTS = ("first", "second", "third", "fourth", "fifth")  # Under that: the pod for each try.
# Our own Envoy puts a key's tenant and objective here, as `tenant=NAME objective=NAME`.
CLIENT = "x-picker-client"
# NGINX Gateway Fabric sets this header on what it sends us, and has an upstream of this name that
# answers 500. It sends requests there itself when a FailClose pool gets no destination.
NGINX_HEADER = "x-epp-host"
NGINX_FAILING_UPSTREAM = "invalid-backend-ref"
# The gateway conformance suite steers and checks a picker with these.
TEST_SELECTION = "test-epp-endpoint-selection"  # In a request: the only addresses to pick from.
TEST_SERVED = "x-conformance-test-served-endpoint"  # In its response: the pod that served.
REQUEST_ID = "x-request-id"
RANK = "x-data-parallel-rank"
PREFILLER = "x-prefiller-host-port"
DEBUG_ENDPOINT = "x-picker-endpoint"
DEBUG_HEADERS = ("x-picker-id", "x-picker-reason", "x-picker-predicted-cached-tokens")
DROPPED_REASON = "x-llm-d-request-dropped-reason"

# Each makes a proxy, a sidecar or the engine send the request somewhere. No client may set one.
ROUTING_HEADERS = (
    DESTINATION,
    SERVED,
    SUBSET,
    RANK,
    PREFILLER,
    "x-data-parallel-host-port",
    "x-encoder-hosts-ports",
    "x-envoy-original-dst-host",
    "x-kv-cache-source-host-port",
    "x-prefiller-url",
    *STEERING_HEADERS,
)

# The current name, which wins, and then the old one.
TENANT_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
REWRITE_HEADERS = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")

# Only a gateway that knows the caller can be trusted with these.
GATEWAY_HEADERS = (
    *TENANT_HEADERS,
    *OBJECTIVE_HEADERS,
    *REWRITE_HEADERS,
    "x-llm-d-slo-ttft-ms",
    "x-llm-d-slo-tpot-ms",
    "x-slo-ttft-ms",
    "x-slo-tpot-ms",
)


def first_of(headers: Mapping[str, str], names: Sequence[str]) -> str | None:
    for name in names:
        if value := headers.get(name):
            return value
    return None
