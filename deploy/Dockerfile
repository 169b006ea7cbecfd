# One image for the web app and the workers. The default base has nvcc, which confirming a CUDA kernel needs; its major
# version must be that of torch's CUDA. With no GPU, `--build-arg BASE=ubuntu:24.04` is several gigabytes smaller.
ARG BASE=nvidia/cuda:13.0.0-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ libseccomp2 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=bind,target=/source \
    python3 -m venv /opt/kernelhub \
    && /opt/kernelhub/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

# Kernels may read the installation, so the home lies outside it.
RUN useradd --uid 10001 --create-home --home-dir /var/lib/kernelhub kernelhub
USER kernelhub
WORKDIR /var/lib/kernelhub
ENV PATH=/opt/kernelhub/bin:$PATH KERNELHUB_HOME=/var/lib/kernelhub

VOLUME /var/lib/kernelhub
EXPOSE 8000
ENTRYPOINT ["kernelhub"]
CMD ["up", "--bind", "0.0.0.0"]
