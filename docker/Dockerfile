# Build from the project's root: docker build -f docker/Dockerfile .
FROM python:3.15-slim AS build
COPY pyproject.toml README.md /source/
COPY r2stream /source/r2stream
COPY connectors /source/connectors
RUN python -m venv /opt/r2stream && /opt/r2stream/bin/pip install --no-cache-dir '/source[avro,delta,msk,notify,protobuf]'

FROM python:3.15-slim
COPY --from=build /opt/r2stream /opt/r2stream
ENV PATH=/opt/r2stream/bin:$PATH NUMBA_CACHE_DIR=/var/cache/r2stream
RUN useradd --uid 10001 r2stream && install -d -o r2stream /data /var/cache/r2stream
USER 10001
WORKDIR /data
# Kernels are compiled for this processor. On another kind, the first start compiles them again.
RUN r2stream compile
EXPOSE 8080
ENTRYPOINT ["r2stream"]
CMD ["--help"]
