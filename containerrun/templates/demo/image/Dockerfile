# A C compiler and make, which is all that the demo needs. The workspace is mounted, not copied.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# A base that has the tools already builds without a network.
RUN if ! { command -v cc && command -v make && test -e /usr/include/stdio.h; } >/dev/null; then \
        apt-get update \
        && apt-get install -y --no-install-recommends gcc libc6-dev make \
        && rm -rf /var/lib/apt/lists/*; \
    fi
