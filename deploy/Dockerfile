# One image for workers and the server: covey, and a project. Build it from covey's checkout.
FROM python:3.13-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home covey

COPY pyproject.toml constraints.txt README.md LICENSE /tmp/covey/
COPY src /tmp/covey/src
COPY examples /tmp/covey/examples
RUN pip install --no-cache-dir --constraint /tmp/covey/constraints.txt '/tmp/covey[temporal]' \
    && rm -r /tmp/covey

ARG PROJECT=deploy/project
COPY --chown=covey ${PROJECT} /project
WORKDIR /project
USER covey

ENTRYPOINT ["covey"]
CMD ["worker"]
