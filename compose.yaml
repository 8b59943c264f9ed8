# docker compose up                  the default models on a CPU, on 127.0.0.1:8000
# docker compose up gpu              a reasoning model on a GPU, on 127.0.0.1:8001
# docker compose up vllm-gateway     two vLLM replicas on two GPUs, behind 127.0.0.1:8002
#
# Clients need a key if LOGITGATE_API_KEY is set.

x-gateway: &gateway
  init: true
  # Docker restarts a container that exits, but never one that is only unhealthy.
  restart: unless-stopped
  # Longer than the server's own shutdown_grace.
  stop_grace_period: 45s
  volumes:
    - models:/cache
  environment:
    LOGITGATE_API_KEY: ${LOGITGATE_API_KEY:-}
    LOGITGATE_ALLOWED_HOSTS: logitgate,gpu,vllm-gateway,host.docker.internal
    HF_TOKEN: ${HF_TOKEN:-}

x-vllm: &vllm
  profiles: [vllm]
  image: vllm/vllm-openai:v0.32.0
  # No reasoning parser: the gateway handles the thought, and a parser would hold grammars back.
  # The one that vLLM turns on by itself for gpt-oss holds nothing back.
  command: ["${MODEL:-Qwen/Qwen3-4B}", "--enable-prompt-tokens-details"]
  restart: unless-stopped
  shm_size: 8g
  healthcheck:
    test: [CMD, curl, --fail, --silent, --show-error, --noproxy, "*", "http://127.0.0.1:8000/health"]
    interval: 15s
    timeout: 5s
    start_period: 30m
  environment:
    HF_TOKEN: ${HF_TOKEN:-}

services:
  logitgate:
    <<: *gateway
    build: {context: ., target: cpu}
    # No key is needed because each port is published on loopback only.
    command: ["serve", "--allow-no-key"]
    ports: ["127.0.0.1:8000:8000"]

  gpu:
    <<: *gateway
    profiles: [gpu]
    build: {context: ., target: cuda}
    command: ["serve", "${MODEL:-Qwen/Qwen3-4B}", "--device", "cuda", "--allow-no-key"]
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  vllm-gateway:
    <<: *gateway
    profiles: [vllm]
    build: {context: ., target: cpu}
    command:
      - serve
      - ${MODEL:-Qwen/Qwen3-4B}
      - --upstream=http://vllm-0:8000
      - --upstream=http://vllm-1:8000
      - --upstream-kind=vllm
      - --allow-no-key
    ports: ["127.0.0.1:8002:8000"]
    # It doesn't wait for them to be healthy, so that one broken replica can't keep it down.
    depends_on: [vllm-0, vllm-1]

  # The replicas compile at the same time, so each has a compile cache of its own.
  vllm-0:
    <<: *vllm
    volumes:
      - vllm-models:/root/.cache/huggingface
      - vllm-0-compiled:/root/.cache/vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  vllm-1:
    <<: *vllm
    volumes:
      - vllm-models:/root/.cache/huggingface
      - vllm-1-compiled:/root/.cache/vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

volumes:
  models:
  vllm-models:
  vllm-0-compiled:
  vllm-1-compiled:
