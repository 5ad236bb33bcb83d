# The image that image/build.py makes, for those who have Docker and no Rust, or no Linux.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    image/build.py --output /image

FROM scratch
COPY --from=build /image/root/ /
ENV PATH=/usr/local/bin
# Numeric, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/dogwatch"]
CMD ["run"]
