FROM python:3.14-slim

RUN --mount=type=bind,target=/source,rw \
    --mount=type=cache,target=/root/.cache/pip \
    pip install --root-user-action ignore --constraint /source/constraints.txt /source

# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --create-home --uid 10001 kinspace && install --directory --owner kinspace /cache
USER kinspace
WORKDIR /home/kinspace

ENV PYTHONUNBUFFERED=1
CMD ["kinspace", "--help"]
