# CPU:   docker build -t logitgate .
# CUDA:  docker build -t logitgate:cuda --target cuda .

FROM python:3.14-slim-bookworm AS base
RUN useradd --uid 1000 --create-home logitgate && install -d -o logitgate /cache
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    LOGITGATE_HOST=0.0.0.0 \
    LOGITGATE_URL_FILE=/tmp/logitgate.url
VOLUME /cache
EXPOSE 8000
# A first start downloads the models, and on a GPU compiles kernels and captures CUDA graphs. The
# first check that passes ends the start period, so a long one delays nothing.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-m", "gateway.cli.health"]
ENTRYPOINT ["logitgate"]
CMD ["serve"]

FROM python:3.14-slim-bookworm AS tools
RUN pip install --no-cache-dir uv==0.14.1 && python -m venv --without-pip /opt/venv
ENV VIRTUAL_ENV=/opt/venv UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /source
COPY pyproject.toml constraints.txt ./

# The dependencies are a layer of their own, which a change to the source leaves alone.
FROM tools AS cpu-dependencies
RUN uv pip install --torch-backend cpu --constraint constraints.txt -r pyproject.toml

FROM tools AS cuda-dependencies
RUN uv pip install --constraint constraints.txt -r pyproject.toml

FROM tools AS package
COPY . .
RUN uv pip install --no-deps .

FROM base AS cuda
# Triton compiles C modules at run time, against the Python headers that the base image has.
# Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-dependencies /opt/venv /opt/venv
COPY --from=package /opt/venv /opt/venv
USER 1000

FROM base AS cpu
COPY --from=cpu-dependencies /opt/venv /opt/venv
COPY --from=package /opt/venv /opt/venv
USER 1000
