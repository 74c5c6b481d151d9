# From the repository's root, on top of the image that your programs run in, or else with a PyTorch of its own:
#   docker build -f deploy/Dockerfile -t my-trainer-pretune:2.11.0 --build-arg BASE=my-trainer:2.11.0 .
#   docker build -f deploy/Dockerfile -t pretune:0.3.0 .
ARG BASE=python:3.12-slim
FROM ${BASE}
USER root

# pretune's extras. `auto` takes the bindings that suit the base's PyTorch, or with no PyTorch cuda13,cuda13-libs.
ARG EXTRAS=auto
# What `auto` first installs in a base with neither PyTorch nor CUDA libraries. Workers time plans against its calls.
ARG TORCH=torch==2.11.0
ARG PYTHON=python3
COPY . /opt/pretune-source
RUN "$PYTHON" /opt/pretune-source/deploy/docker/install.py /opt/pretune-source "$EXTRAS" "$TORCH" \
    && rm -r /opt/pretune-source \
    && pretune --version

# GKE mounts the driver there and does not tell the loader. It comes last, so the base's own libraries are found first.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64:/usr/local/nvidia/lib

# Numeric, so that Kubernetes can tell that it is not root, and named, for libraries that look the user up.
RUN echo 'pretune:x:10001:10001::/home/pretune:/bin/sh' >>/etc/passwd \
    && echo 'pretune:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 /home/pretune
USER 10001:10001
ENV HOME=/home/pretune
WORKDIR /home/pretune
ENTRYPOINT ["pretune"]
CMD ["worker"]
