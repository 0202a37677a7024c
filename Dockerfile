# docker build -t spectre-gateway .                             the gateway
# docker build -t spectre-target --target target .              the official SGLang image with the plugins
# docker build -t spectre-target-vllm --target target-vllm .    the official vLLM image with the plugin
# docker build -t spectre-cpu --target cpu .                    SGLang and the plugins, for machines with no GPU
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
ARG VLLM_IMAGE=vllm/vllm-openai:v0.33.0


FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY compression compression
COPY engine_patches engine_patches
COPY gateway gateway
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


# SGLang depends on all that the plugins import. With no index and no dependencies, pip cannot
# change another package.
FROM ${SGLANG_IMAGE} AS target
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-index --no-deps /wheel/*.whl \
    && python3 -c "import spectre.engine_patches.protocol, spectre.engine_patches.sglang_plugin"


# The same for vLLM. It would only log a plugin that it cannot import, so the build tries that.
FROM ${VLLM_IMAGE} AS target-vllm
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-index --no-deps /wheel/*.whl \
    && python3 -c "import spectre.engine_patches.vllm_plugin.hooks"


# The CPU platform compiles its kernels at the first start, for the processor that it finds.
FROM ${PYTHON_IMAGE} AS cpu-base
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/spectre
ENV PATH=/opt/spectre/bin:$PATH SPECTRE_CPU=1

FROM cpu-base AS cpu
COPY requirements.lock /tmp/
RUN pip install --no-cache-dir --constraint /tmp/requirements.lock sglang
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /tmp/requirements.lock /wheel/*.whl


FROM wheel AS environment
ARG EXTRAS=""
COPY requirements.lock ./
RUN python3 -m venv --without-pip /opt/spectre \
    && python3 -m pip --python /opt/spectre/bin/python install --no-cache-dir \
        --constraint requirements.lock "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"

FROM ${PYTHON_IMAGE} AS gateway
# As process 1, Python would lose a SIGTERM that comes before it has set its handlers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /tmp --shell /usr/sbin/nologin spectre
COPY --from=environment /opt/spectre /opt/spectre
ENV PATH=/opt/spectre/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000
# Live, not ready: a restart does not help a gateway whose engines are down.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-IS", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/spectre/live'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "spectre"]
CMD ["serve", "--config", "/etc/spectre/spectre.yaml"]
