ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build

# Debian removes superseded versions from its archive, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends binutils tini \
 && rm -rf /var/lib/apt/lists/*

# The environment borrows the base image's pip instead of carrying a second copy.
RUN python -m venv --without-pip --system-site-packages /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /src
# "-full" adds every extra: the file stores and tracing.
ARG VARIANT=""
COPY image/requirements${VARIANT}.txt requirements.txt
COPY image/shrink ./
RUN python -m pip install --quiet --no-cache-dir --ignore-installed --only-binary :all: \
      --require-hashes -r requirements.txt \
 && sh shrink /opt/venv

COPY pyproject.toml README.md LICENSE ./
COPY runtime runtime
COPY image/entrypoint.py image/fit-runtime image/pip image/record.py image/setuptools.cfg ./
# With no index, the install fails if the pins are behind pyproject.toml.
# hadolint ignore=DL3013
RUN record=/opt/venv/share/runtime \
 && python -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir "$record" . \
 && python -m pip install --quiet --no-cache-dir --no-index "$record"/*.whl \
 && python record.py "$VARIANT" \
 && python -m pip install --quiet --no-cache-dir --no-index -r "$record/requirements.txt" \
 && python -m pip list --local --format freeze >"$record/shipped.txt" \
 && install -m 644 setuptools.cfg "$record" \
 && install fit-runtime pip /opt/venv/bin \
 && install pip /opt/venv/bin/pip3 \
 && install entrypoint.py /opt/venv/bin/entrypoint


FROM ${BASE_IMAGE}

COPY --from=build /usr/bin/tini /usr/bin/tini
# The image's user owns the environment, so `RUN pip install` needs no `USER root`.
COPY --from=build --chown=10001:10001 /opt/venv /opt/venv

ENV PATH=/opt/venv/bin:$PATH \
    VIRTUAL_ENV=/opt/venv \
    HOME=/home/agent \
    PYTHONUNBUFFERED=1 \
    PIP_CONSTRAINT=/opt/venv/constraints.txt \
    UV_CONSTRAINT=/opt/venv/constraints.txt \
    UV_PROJECT_ENVIRONMENT=/opt/venv \
    UV_PYTHON=/opt/venv/bin/python \
    DIST_EXTRA_CONFIG=/opt/venv/share/runtime/setuptools.cfg \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    AGENT_DIR=/agent \
    AGENT_STATE_DIR=/var/lib/agent \
    SAM_HTTP_HOST=0.0.0.0 \
    SAM_HTTP_PORT=10000

# Only Python 3.11's image has these two. Nothing needs them, and it pins releases with known flaws.
RUN [ ! -d /usr/local/lib/python3.11/site-packages/setuptools ] \
 || /usr/local/bin/python -B -m pip uninstall --quiet --yes setuptools wheel

# The import proves that the shrunk libraries load. It also compiles the parts of the standard
# library that they use: python:slim has no bytecode, and only root can write it.
RUN groupadd --gid 10001 agent \
 && useradd --no-log-init --create-home --uid 10001 --gid 10001 agent \
 && install -d -o 10001 -g 10001 /agent /home/agent \
 && install -d -o 10001 -g 10001 -m 1777 /home/agent/.cache \
 && install -d -o 10001 -g 10001 -m 777 /var/lib/agent \
 && python -c 'import a2a.types, cryptography.x509, langgraph.graph, psycopg, uvicorn, zstandard; \
import solace.messaging.messaging_service'

ARG VERSION=dev
ARG REVISION=""
ARG SOURCE=""
LABEL org.opencontainers.image.title="solace-agent-mesh-langgraph" \
      org.opencontainers.image.description="Runs a LangGraph graph as an A2A agent on Solace Agent Mesh" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.source="${SOURCE}"

# Kubernetes can check runAsNonRoot only against a number.
USER 10001:10001
WORKDIR /agent
# A new volume takes the folder's mode, so any UID can write to it, even with a read-only root.
VOLUME /var/lib/agent
EXPOSE 10000
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["sam-langgraph", "health"]
# -s keeps tini reaping, and quiet, where it is not PID 1, as under `docker run --init`.
ENTRYPOINT ["tini", "-s", "--", "entrypoint"]
CMD ["run"]
