# Three images from one Debian slim base: `servers` (Mosquitto and Redis), `edge` (the services, without torch), and
# `cloud` (the recorder and the trainer), which only the profile `retraining` builds.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS base
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin steadfuse \
    && install -d -o steadfuse -g steadfuse -m 700 /keys /data

FROM base AS servers
RUN apt-get update \
    && apt-get install --yes --no-install-recommends mosquitto mosquitto-clients redis-server \
    && rm -rf /var/lib/apt/lists/*
COPY --chown=steadfuse mosquitto/ /etc/steadfuse/
USER 10001:10001

FROM base AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 ca-certificates openssl \
    && rm -rf /var/lib/apt/lists/*

FROM python AS libraries
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv
# The root is read-only, so bytecode that is not compiled now would be compiled at every start.
ENV UV_PROJECT_ENVIRONMENT=/opt/steadfuse UV_PYTHON=/usr/bin/python3 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
# py-rattler fetches servers for `steadfuse run`; here they are containers.
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project --no-install-package py-rattler

FROM libraries AS project
COPY README.md LICENSE ./
COPY shared shared
COPY edge edge
COPY cloud cloud
COPY services services
RUN /opt/uv/bin/uv pip install --no-deps --prefix /project --python /opt/steadfuse/bin/python .

# A model's archive.parquet holds raw training data, which only retraining reads. It is deleted in a stage of its own,
# since a later deletion would leave it in a layer of the edge image.
FROM project AS edge-project
RUN find /project /source/services -name archive.parquet -delete

FROM python AS edge
COPY --from=libraries /opt/steadfuse /opt/steadfuse
COPY --from=edge-project /project /opt/steadfuse
COPY --from=edge-project --chown=steadfuse /source/services/steadfuse_services/demo /plant
ENV PATH=/opt/steadfuse/bin:$PATH
USER 10001:10001
RUN steadfuse stack folders
ENTRYPOINT ["steadfuse"]

FROM libraries AS installers
RUN /opt/uv/bin/pip install --no-cache-dir py-rattler \
    && /opt/uv/bin/uv export --frozen --no-dev --no-emit-project --extra cloud --quiet \
        --prune torch --prune cvxpy --prune py-rattler --output-file /opt/uv/requirements.txt

FROM python AS cloud
ENV PATH=/opt/steadfuse/bin:$PATH MPLCONFIGDIR=/tmp
ENTRYPOINT ["steadfuse"]
COPY --from=installers /opt/uv /opt/uv
# PyPI's torch needs 5 GB of CUDA libraries, so this one comes from conda-forge, with a Python of its own.
# rattler's threads can abort an interpreter that shuts down in the usual way.
# /data/store is where the trainer's own volume is mounted, within the recorder's.
RUN /opt/uv/bin/python -c 'import asyncio, os, rattler; \
specs = ["python 3.12.*", "pytorch 2.13.* cpu_generic*"]; \
records = asyncio.run(rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())); \
asyncio.run(rattler.install(records, "/opt/steadfuse", show_progress=False)); os._exit(0)' \
    && /opt/uv/bin/uv pip install --no-cache --no-deps --compile-bytecode --python /opt/steadfuse/bin/python \
        --requirements /opt/uv/requirements.txt \
    && rm -rf /root/.cache /opt/steadfuse/include \
    && install -d -o steadfuse -g steadfuse -m 700 /data/store
COPY --from=project /project/bin /opt/steadfuse/bin
COPY --from=project /project/lib/python3*/site-packages /opt/steadfuse/lib/python3.12/site-packages
COPY --chown=steadfuse services/steadfuse_services/demo /plant
USER 10001:10001
