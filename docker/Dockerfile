# One image for the head, the workers and the job. Build it from the checkout: docker build -f docker/Dockerfile .
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /source/
COPY ipusim /source/ipusim
COPY ops /source/ops
COPY scheduler /source/scheduler
RUN pip install --no-cache-dir /source && rm -rf /source

RUN useradd --create-home --uid 1000 ipusim
USER 1000
WORKDIR /home/ipusim

# With this file in its home, Ray does not ask metadata addresses which cloud it is in.
RUN echo '{}' > ray_bootstrap_config.yaml
# Without the last setting, a head would still post a report to say that reports are off.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# Frees weights in the object store as soon as they have been delivered.
ENV RAY_free_objects_period_milliseconds=0

CMD ["ipusim", "--help"]
