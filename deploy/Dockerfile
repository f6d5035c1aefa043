# From the root of a Ferrule checkout:
#   docker build -f deploy/Dockerfile -t refund-desk .

FROM python:3.13-slim AS build
RUN python -m venv /opt/venv
COPY pyproject.toml README.md LICENSE /ferrule/
COPY src /ferrule/src
# Add your app's own dependencies here.
RUN /opt/venv/bin/pip install --no-cache-dir "/ferrule[postgres]"

FROM python:3.13-slim
RUN useradd --create-home --uid 10001 app
COPY --from=build /opt/venv /opt/venv
WORKDIR /home/app
# Put your app's folder here, and its file in the last line.
COPY --chown=app examples/ ./
USER 10001

# It listens beyond loopback, so it starts only with auth, or with OAUTH_REQUIRED=false if it is public.
ENV PATH=/opt/venv/bin:$PATH MCP_TRANSPORT_TYPE=http HOST=0.0.0.0 PORT=3000 MCP_LOG_FORMAT=json
EXPOSE 3000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", \
    "import os, urllib.request; urllib.request.urlopen('http://127.0.0.1:%s/mcp/health' % os.environ['PORT'])"]

# No shell in between, so SIGTERM reaches the server and it hands its tasks over.
ENTRYPOINT ["ferrule"]
CMD ["run", "refund_desk.py"]
