apiVersion: v2
name: picker
description: Routes each LLM request to the vLLM pod that already holds its prefix
type: application
version: 0.3.0
appVersion: 0.3.0
# Envoy runs as a native sidecar.
kubeVersion: ">=1.29.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
