# From the repository's root: docker build -f deploy/head.Dockerfile -t skerry-head .
FROM python:3.11-slim

# Only the export needs torch, so the CPU build will do. It goes first: other packages would pull
# the default one.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "$TORCH"

ARG PACKAGES="s3fs gcsfs"
COPY . /source
RUN pip install --no-cache-dir "/source[datasets,diffusers,tensorboard,wandb]" $PACKAGES \
 && useradd --create-home --uid 1000 skerry && install -d -o skerry /data

USER 1000
ENV HOME=/home/skerry
WORKDIR /data
VOLUME /data
EXPOSE 7000 7080
CMD ["skerry", "syncer", "/data/recipe.yaml", "--run-dir=/data/run", "--listen=0.0.0.0:7000", "--http=0.0.0.0:7080"]
