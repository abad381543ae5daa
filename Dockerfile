# docs/install.md shows how to build and run it.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
WORKDIR /nibble
COPY . .
# This image's NCCL suits its version of CUDA; the newest package may not.
RUN make package && cp -L /usr/lib/*/libnccl.so.2 dist/

FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
COPY --from=build /nibble/dist/libnccl.so.2 /usr/local/lib/
COPY --from=build /nibble/dist/*.deb /tmp/
RUN apt-get update && apt-get install -y /tmp/*.deb libibverbs1 ibverbs-providers && ldconfig && \
    rm -r /tmp/*.deb /var/lib/apt/lists/*
EXPOSE 8000
ENTRYPOINT ["nibble"]
