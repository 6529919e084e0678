# Intel cards.
#
#   hybrid image build --isa avx2 --backends xpu
#   HYBRID_API_KEY=... MODELS=/folder/of/models MODEL=x.gguf RENDER_GID=... docker compose -f compose.intel.yaml up
services:
  hybrid:
    image: hybrid:avx2-xpu
    command: ["serve", "/models/${MODEL:?}", "--auto"]
    environment:
      HYBRID_API_KEY: ${HYBRID_API_KEY:?}
    ports: ["8080:8080"]
    volumes: ["${MODELS:?}:/models:ro", "cache:/cache"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:?}"]  # getent group render
volumes:
  cache:
