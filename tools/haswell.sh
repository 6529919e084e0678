#!/usr/bin/env bash
# tools/haswell.sh MODEL.gguf [IMAGE]: serves from an image on QEMU's Haswell, which has AVX2 and nothing later,
# and prints an answer. Needs Buildah, qemu-user-static and curl.
set -euo pipefail
port=18091 qemu=/qemu
container=$(buildah from --pull-never "${2:-hybrid:avx2}")
trap 'kill "${server:-}"; wait; buildah rm "$container" >/dev/null' EXIT
buildah copy --quiet "$container" "$(command -v qemu-x86_64-static)" $qemu

# QEMU does not follow a child process, so each of the engine's programs gets a wrapper.
buildah run --isolation chroot --user root "$container" -- sh -c '
  for program in $HYBRID_ENGINE/cpu/llama-server $HYBRID_ENGINE/cpu/hybrid-probe; do
    mv $program $program.real
    printf "#!/bin/sh\nexec $0 -cpu Haswell $program.real \"\$@\"\n" > $program
    chmod 755 $program
  done' $qemu
buildah run --isolation chroot --volume "$(realpath "$1"):/models/model.gguf:ro" "$container" -- \
  $qemu -cpu Haswell /opt/hybrid/python/bin/python -m hybrid \
  serve /models/model.gguf --auto --ctx 512 --host 127.0.0.1 --port $port &
server=$!

curl --silent --fail --retry 300 --retry-delay 1 --retry-all-errors 127.0.0.1:$port/health
curl --silent --fail 127.0.0.1:$port/v1/completions -d '{"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}'
