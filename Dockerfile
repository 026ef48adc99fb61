# The image for `pipeloom export --to kubernetes`. On x86-64, torch's wheel brings CUDA and NCCL,
# and the node supplies the driver.
FROM python:3.11-slim

# `compile` needs a C++ compiler, and NCCL needs the verbs libraries to use InfiniBand.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, so that a change to Pipeloom does not download it again.
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt torch

COPY . /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[hf]'

RUN useradd --uid 1000 --create-home pipeloom && install -d -o pipeloom /data
USER 1000
WORKDIR /data
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
ENTRYPOINT ["pipeloom"]
