#!/usr/bin/env bash
# Builds the images for `make e2e-node` without Docker or a registry, into .tools/node/*.tar.
set -euo pipefail
cd "$(dirname "$0")/../.."

for program in buildah debootstrap busybox; do
  command -v $program >/dev/null ||
    { echo "$program is missing: see CONTRIBUTING.md for the packages" >&2; exit 1; }
done
cache=$PWD/.tools/node
python=.venv/bin/python
mkdir -p "$cache/wheels"

buildah() { command buildah --root "$cache/storage" --runroot "$cache/run" "$@"; }

from_folder() { # NAME FOLDER ENTRYPOINT
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$2" / >/dev/null
  buildah config --env PATH=/usr/local/bin:/usr/bin:/bin --entrypoint "$3" "$container"
  buildah commit --quiet --rm "$container" "localhost/$1" >/dev/null
}

save() {
  rm -f "$cache/$1.tar"
  buildah push --quiet "localhost/$1" "docker-archive:$cache/$1.tar:localhost/$1:e2e"
}

if [[ ! -d $cache/debian ]]; then
  echo "Making a Debian base image, once"
  rm -rf "$cache/debian.part"
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
    bookworm "$cache/debian.part" >"$cache/debootstrap.log"
  rm "$cache"/debian.part/var/cache/apt/archives/*.deb
  mv "$cache/debian.part" "$cache/debian"
fi
buildah inspect localhost/base >/dev/null 2>&1 || from_folder base "$cache/debian" '[]'

if [[ ! -f $cache/pause.tar ]]; then
  install -D "$(command -v busybox)" "$cache/pause/busybox"
  from_folder pause "$cache/pause" '["/busybox", "sleep", "inf"]'
  save pause
fi

# Stands in for Envoy's official image, with the same entry point.
envoy=$($python -c 'from picker.envoy.process import find_envoy; print(find_envoy())')
if [[ ! $cache/envoy.tar -nt $envoy ]]; then
  container=$(buildah from localhost/base)
  buildah add --quiet "$container" "$envoy" /usr/local/bin/envoy >/dev/null
  buildah config --entrypoint '["/usr/local/bin/envoy"]' "$container"
  buildah commit --quiet --rm "$container" localhost/envoy >/dev/null
  save envoy
fi

# Stands in for vLLM's image. It holds only links: node.py mounts /usr and .venv-vllm into it.
if [[ ! -f $cache/vllm.tar ]]; then
  mkdir -p "$cache"/vllm/{etc,root,tmp}
  cp "$cache"/debian/etc/{passwd,group,nsswitch.conf} "$cache/vllm/etc/"
  for link in bin lib lib64 sbin; do ln -sfn usr/$link "$cache/vllm/$link"; done
  from_folder vllm "$cache/vllm" '[]'
  save vllm
fi
# The node has no way out, so the model of deploy/vllm/cpu.yaml is fetched here.
$python - <<'END'
from huggingface_hub import snapshot_download
from tests.support.real_vllm import MODEL
snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
END

echo "Building deploy/Dockerfile"
if ! cmp -s requirements/runtime.txt "$cache/wheels/runtime.txt"; then
  download="$python -m pip download --quiet --python-version 3.11 --only-binary :all: -d $cache/wheels"
  $download --require-hashes -r requirements/runtime.txt
  $download hatchling
  cp requirements/runtime.txt "$cache/wheels/"
fi
buildah build --isolation chroot --pull-never --volume "$cache/wheels:/wheels:ro" \
  --build-arg BASE=localhost/base --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels \
  --file deploy/Dockerfile --tag localhost/kv-picker .
save kv-picker
buildah rmi --prune >/dev/null
buildah images localhost/kv-picker
