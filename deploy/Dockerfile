# From the repository's root: docker build -f deploy/Dockerfile -t kv-picker:0.3.0 .
# It builds for amd64 and arm64. BASE is a Debian or Ubuntu with Python 3.11 or later and its venv.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
# `envoy` adds Envoy, for `--listen`, and DuckDB, for `picker report`.
ARG REQUIREMENTS=runtime
# For a mirror, or for wheels in a mounted folder.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY requirements/$REQUIREMENTS.txt /requirements.txt
RUN python3 -m venv /opt/picker \
    && /opt/picker/bin/pip install --quiet --no-compile --require-hashes --only-binary :all: -r /requirements.txt
COPY . /source
# Without hf-xet, which speeds up large downloads, tokenizer files come by plain HTTP.
RUN /opt/picker/bin/pip install --quiet --no-compile --no-deps /source \
    && /opt/picker/bin/pip uninstall --quiet --yes hf-xet pip setuptools \
    && /opt/picker/bin/python /source/deploy/assemble_image.py /image

FROM scratch
COPY --from=build /image /
LABEL org.opencontainers.image.title=picker org.opencontainers.image.licenses=Apache-2.0
# Only /tmp has to be writable.
ENV PATH=/opt/picker/bin:/usr/bin:/bin HOME=/tmp LANG=C.UTF-8
USER 65532:65532
# A library that was left behind fails the build, and not the first pod.
RUN ["python3", "-Bc", "import ctypes, grpc, numpy, ssl, tokenizers, uvloop, zmq, picker.server"]
EXPOSE 9002 9003 9090
# With `serve`, so that the image takes the arguments that llm-d's charts pass.
ENTRYPOINT ["picker", "serve"]
