# The image for routers and CPU workers.
#   ./dev package
#   docker build -f deploy/Dockerfile -t baton:0.1.0 build/package
ARG BASE=debian:12-slim

FROM ${BASE} AS unpack
# Name one if the folder holds several.
ARG VERSION=*
ADD baton-${VERSION}-linux-x86_64-cpu.tar.gz /unpacked/
RUN mv --no-target-directory /unpacked/* /opt/baton

FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /tmp --no-create-home baton \
    && install --directory --owner 65532 --group 65532 /cache
COPY --from=unpack /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH HF_HOME=/cache BATON_HOST=0.0.0.0
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 8000 50051
ENTRYPOINT ["baton"]
CMD ["serve"]
