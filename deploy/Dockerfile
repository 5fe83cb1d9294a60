# The muster command and the example. From the project's root:
#   docker build -f deploy/Dockerfile -t muster .
FROM debian:12 AS build
WORKDIR /source
COPY scripts/install-packages scripts/
RUN scripts/install-packages build
COPY . .
RUN make

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends dataset-fashion-mnist libabsl20220623 libc-ares2 \
      libhwy1 libprotobuf32 libre2-9 libssl3 libstdc++6 libxxhash0 zlib1g \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/build/bin/muster /source/build/bin/fashion-mnist /usr/local/bin/
USER 65534:65534
ENTRYPOINT ["muster"]
