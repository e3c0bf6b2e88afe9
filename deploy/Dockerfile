# From the checkout: docker build -f deploy/Dockerfile -t repertory .
FROM python:3.11-slim
ARG EXTRAS=mujoco
# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY . /opt/repertory
RUN pip install --no-cache-dir -c /opt/repertory/constraints.txt "/opt/repertory[${EXTRAS}]" nvidia-ml-py
RUN useradd --create-home --uid 1000 repertory
# Ray writes its token there, and Repertory its kernels. A pod may be given any user id.
RUN chmod 1777 /home/repertory
ENV HOME=/home/repertory
# Where GKE mounts the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/repertory
CMD ["repertory", "--help"]
