# A data node. From the root of a checkout:
#
#   docker build --file launch/Dockerfile --tag rpcloader-node \
#       --build-arg PYTHON=3.11 --build-arg PACKAGES='torch==2.6.0 torchvision==0.21.0' .
#
# Give the trainer's Python minor version, and its versions of whatever the dataset imports.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim

ARG PACKAGES=torch
COPY pyproject.toml README.md /src/
COPY rpcloader /src/rpcloader
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend cpu /src ${PACKAGES} \
    && useradd --create-home --uid 1000 node

USER 1000
# The launcher refuses a key that others can read, as they can a mounted secret. So it gets a copy.
ENV RPCLOADER_KEY_FILE=/tmp/rpcloader-key
EXPOSE 6543 6544
HEALTHCHECK --timeout=15s CMD ["rpcloader", "status", "127.0.0.1"]
ENTRYPOINT ["sh", "-ec", "install -m 600 /run/secrets/rpcloader/key \"$RPCLOADER_KEY_FILE\"; exec python -m rpcloader.launch --host 0.0.0.0 --data-port 6544 \"$@\"", "sh"]
