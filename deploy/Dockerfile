# From the repository's root: docker build -f deploy/Dockerfile -t kv-picker:0.2.1 .
# BASE needs python3 (3.11 or later) with venv, glibc, sh and sleep.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
# For a mirror, or for wheels in a mounted folder.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY requirements/runtime.txt /source/
RUN python3 -m venv /opt/picker \
    && /opt/picker/bin/pip install --quiet --require-hashes --only-binary :all: -r /source/runtime.txt
COPY . /source
RUN /opt/picker/bin/pip install --quiet --no-deps /source \
    && /opt/picker/bin/pip uninstall --quiet --yes pip setuptools
# Never imported: NumPy's tests, and the bytecode of the Kubernetes client's generated calls.
RUN cd /opt/picker/lib/python3*/site-packages \
    && find numpy -type d -name tests -prune -exec rm -r {} + \
    && rm -rf kubernetes/client/api/__pycache__ kubernetes/aio/client/api/__pycache__

FROM $BASE
COPY --from=build /opt/picker /opt/picker
# Only /tmp has to be writable.
ENV PATH=/opt/picker/bin:$PATH HOME=/tmp
USER 65532:65532
EXPOSE 9002 9003 9090
# With `serve`, so that the image takes the arguments that llm-d's charts pass.
ENTRYPOINT ["picker", "serve"]
