# docs/getting-started.md shows how to build and run it.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
WORKDIR /nibble
COPY . .
RUN make package

FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
# It has to suit the version of CUDA, which the newest package may not.
ARG NCCL=2.28.9-1+cuda13.0
COPY --from=build /nibble/dist/*.deb /tmp/
RUN apt-get update && apt-get install -y /tmp/*.deb "libnccl2=$NCCL" libibverbs1 ibverbs-providers && \
    rm -r /tmp/*.deb /var/lib/apt/lists/*
EXPOSE 8000
ENTRYPOINT ["nibble"]
