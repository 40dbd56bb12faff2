#!/usr/bin/env bash
# Runs the cluster suite on a new kind cluster, and deletes the cluster. Needs Docker and kind.
# The tests behind Istio also need `istioctl`, and GATEWAY_CRDS as for `make e2e-gateway`.
set -euo pipefail
cd "$(dirname "$0")/../.."

for program in docker kind; do
  command -v $program >/dev/null || { echo "$program is not on PATH" >&2; exit 1; }
done
name=picker-e2e-$$
export E2E_IMAGE=kv-picker:e2e E2E_KUBECONFIG
docker build --file deploy/Dockerfile --tag $E2E_IMAGE .

folder=$(mktemp -d)
E2E_KUBECONFIG=$folder/kubeconfig
trap 'kind delete cluster --name $name --kubeconfig "$E2E_KUBECONFIG"; rm -r "$folder"' EXIT
kind create cluster --name $name --kubeconfig "$E2E_KUBECONFIG" --wait 3m \
  --config "${E2E_KIND_CONFIG:-deploy/kind/cluster.yaml}"
kind load docker-image --name $name $E2E_IMAGE
if [[ -n ${GATEWAY_CRDS:-} ]]; then
  IFS=: read -ra definitions <<<"$GATEWAY_CRDS"
  PATH=$PWD/.tools/bin:$PATH kubectl --kubeconfig "$E2E_KUBECONFIG" apply --server-side \
    "${definitions[@]/#/--filename=}"
  istioctl install --kubeconfig "$E2E_KUBECONFIG" --skip-confirmation --set profile=minimal \
    --set values.pilot.env.ENABLE_GATEWAY_API_INFERENCE_EXTENSION=true
fi
.venv/bin/pytest -m cluster tests/cluster "$@"
