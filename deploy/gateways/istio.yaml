# Needs istiod with ENABLE_GATEWAY_API_INFERENCE_EXTENSION=true.
#
# Istio leaves `Expect: 100-continue` to the pod, but the picker wants the body before it picks one.
# Most clients send the body after 1 s anyway. For one that still waits at 1.25 s, the pod is picked
# by load, and the request gets 417 if that pod cannot serve it. ENABLE_100_CONTINUE_HEADERS=false
# in istiod ends both waits.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: istio
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
# Keeps a client's own x-request-id, which Istio would replace, so that `picker explain` finds it.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: inference
spec:
  workloadSelector:
    labels:
      gateway.networking.k8s.io/gateway-name: inference
  configPatches:
    - applyTo: NETWORK_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter: {name: envoy.filters.network.http_connection_manager}
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            preserve_external_request_id: true
            # Or Envoy would change one digit of a UUID, in the requests that it traces.
            request_id_extension:
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.request_id.uuid.v3.UuidRequestIdConfig
                pack_trace_reason: false
