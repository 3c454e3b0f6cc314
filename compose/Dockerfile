# One image for all the services and the dashboard. Build it from the repository's root.
ARG PYTHON_VERSION=3.11
FROM python:${PYTHON_VERSION}-slim-bookworm

ENV PIP_CONSTRAINT=/build/constraints.txt \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore
WORKDIR /build
COPY constraints.txt ./

# First and alone, because PyPI's torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --only-binary=:all: --no-deps --index-url="$TORCH_INDEX" torch

# With empty packages in place of the source, so that editing the source keeps this layer.
ARG EXTRAS=all
COPY pyproject.toml ./
RUN mkdir -p clients/policyfuzz protos/policyfuzz_protos services/policyfuzz_services \
    && touch README.md \
    && pip install --only-binary=:all: ".[$EXTRAS]"

COPY . .
RUN pip install --no-deps --force-reinstall . \
    && useradd --uid=10001 --no-create-home --home-dir=/tmp policyfuzz \
    && install --directory --owner=policyfuzz /store

# Numba compiles the walker into its cache. With few arenas, malloc reuses what idle threads freed.
ENV NUMBA_CACHE_DIR=/tmp/numba \
    MALLOC_ARENA_MAX=2 \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    POLICYFUZZ_STORE=/store \
    POLICYFUZZ_PROBES=0.0.0.0:50050 \
    POLICYFUZZ_PROMETHEUS=0.0.0.0:9464
USER 10001
WORKDIR /tmp
ENTRYPOINT ["policyfuzz"]
