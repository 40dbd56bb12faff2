static_resources:
  listeners:
  - name: clients
    address:
      socket_address:
        address: 127.0.0.1
        port_value: 8080
    enable_reuse_port: false
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: clients
          normalize_path: true
          merge_slashes: true
          path_with_escaped_slashes_action: UNESCAPE_AND_FORWARD
          use_remote_address: true
          preserve_external_request_id: true
          http_protocol_options:
            accept_http_10: true
            default_host_for_http_10: picker
            ignore_http_11_upgrade:
            - prefix: TLS/
          request_headers_timeout: 60s
          stream_idle_timeout: 3600s
          delayed_close_timeout: 60s
          upgrade_configs:
          - upgrade_type: websocket
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-gateway-destination-endpoint
              - remove: x-gateway-destination-endpoint-served
              - remove: x-gateway-destination-endpoint-subset
              - remove: x-data-parallel-host-port
              - remove: x-data-parallel-rank
              - remove: x-encoder-hosts-ports
              - remove: x-envoy-original-dst-host
              - remove: x-kv-cache-source-host-port
              - remove: x-prefiller-host-port
              - remove: x-prefiller-url
              - remove: x-llm-d-inference-fairness-id
              - remove: x-gateway-inference-fairness-id
              - remove: x-llm-d-inference-objective
              - remove: x-gateway-inference-objective
              - remove: x-llm-d-model-name-rewrite
              - remove: x-gateway-model-name-rewrite
              - remove: x-llm-d-slo-ttft-ms
              - remove: x-llm-d-slo-tpot-ms
              - remove: x-slo-ttft-ms
              - remove: x-slo-tpot-ms
          route_config:
            virtual_hosts:
            - name: pool
              domains:
              - '*'
              routes:
              - match:
                  safe_regex:
                    regex: /v1/(completions|chat/completions|embeddings|messages|messages/count_tokens|realtime)/?
                route:
                  cluster: pods
                  timeout: 0s
              - match:
                  safe_regex:
                    regex: /v1/(responses|models|audio)(/.*)?
                route:
                  cluster: pods
                  timeout: 0s
              - match:
                  safe_regex:
                    regex: (/v1|/v2)?/(rerank|score|embed|classify|pooling)
                route:
                  cluster: pods
                  timeout: 0s
              - match:
                  safe_regex:
                    regex: /(tokenize|detokenize|invocations|health|ping|version)
                route:
                  cluster: pods
                  timeout: 0s
              - match:
                  prefix: /
                direct_response:
                  status: 404
                  body:
                    inline_string: '{"error":{"message":"Not an inference route.","type":"not_found","code":404}}'
                typed_per_filter_config:
                  envoy.filters.http.ext_proc:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExtProcPerRoute
                    disabled: true
          http_filters:
          - name: envoy.filters.http.ext_proc
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              grpc_service:
                envoy_grpc:
                  cluster_name: picker
              processing_mode:
                request_header_mode: SEND
                request_body_mode: FULL_DUPLEX_STREAMED
                request_trailer_mode: SEND
                response_header_mode: SEND
                response_body_mode: FULL_DUPLEX_STREAMED
                response_trailer_mode: SEND
              message_timeout: 60s
              allow_content_length_header: true
              status_on_error:
                code: ServiceUnavailable
              metadata_options:
                receiving_namespaces:
                  untyped:
                  - envoy.lb
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
  clusters:
  - name: picker
    type: STATIC
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 1000000
        max_pending_requests: 1000000
        max_requests: 1000000
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options: {}
    load_assignment:
      cluster_name: picker
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: 9002
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        '@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        common_tls_context:
          alpn_protocols:
          - h2
  - name: pods
    type: ORIGINAL_DST
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 1000000
        max_pending_requests: 1000000
        max_requests: 1000000
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http_protocol_options: {}
        common_http_protocol_options:
          idle_timeout: 4s
    lb_policy: CLUSTER_PROVIDED
    cleanup_interval: 3600s
    original_dst_lb_config:
      metadata_key:
        key: envoy.lb
        path:
        - key: x-gateway-destination-endpoint
overload_manager:
  resource_monitors:
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      '@type': type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 1000000
