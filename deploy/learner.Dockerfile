# From the repository's root: docker build -f deploy/learner.Dockerfile -t skerry-learner .
FROM python:3.11-slim

# Triton compiles its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*

# torch goes first, in the build that fits the nodes' driver: cu130 needs driver 580, and cu126 runs
# on older ones and is the only build for a V100. Other packages would pull the default build.
ARG TORCH=torch==2.13.0
ARG CUDA=cu130
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$CUDA" "$TORCH"

ARG PACKAGES="s3fs gcsfs"
COPY . /source
RUN pip install --no-cache-dir "/source[datasets,diffusers,hybrid,qlora,tensorboard,wandb]" $PACKAGES \
 && useradd --create-home --uid 1000 skerry

USER 1000
ENV HOME=/home/skerry NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver there, and tells no one.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
WORKDIR /home/skerry
# With the content of join.json in SKERRY_JOIN.
CMD ["sh", "-c", "exec python -m skerry.deploy.node --name \"$(hostname)\""]
