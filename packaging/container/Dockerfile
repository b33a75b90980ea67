# Build it from the repository's root: docker build -f packaging/container/Dockerfile -t tearless .
# docs/guide/containers.md says how to use it.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package tearless --no-default-features --features vendored-openssl \
    && strip target/release/tearless

FROM debian:bookworm-slim
COPY --from=build /source/target/release/tearless /usr/local/bin/tearless
COPY packaging/container/torrc /etc/tearless/torrc
# A new volume gets the owner and the mode of the directory that it covers.
RUN install -d -m 755 /keys /etc/tearless/torrc.d \
    && chmod 644 /etc/tearless/torrc \
    && install -d -m 700 -o 65532 -g 65532 /var/lib/tearless
USER 65532:65532
VOLUME /var/lib/tearless
# A flooded service is degraded, which is exit code 3. Restarting it would only help the attacker.
HEALTHCHECK --interval=30s --timeout=20s --start-period=5m --retries=3 \
    CMD tearless status --check --data-directory /var/lib/tearless || [ $? -eq 3 ]
ENTRYPOINT ["tearless"]
CMD ["--defaults-torrc", "/dev/null", "-f", "/etc/tearless/torrc"]
