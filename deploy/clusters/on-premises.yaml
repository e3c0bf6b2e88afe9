# Machines that you can reach by ssh, each with venv, rsync and the same Python, 3.11 or newer. Ray
# refuses a node whose version differs even in its last number.
# Fill in `provider` and `auth`, and run `ray up` on this file from Repertory's checkout.
cluster_name: repertory
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  # Ray copies this key to the head, so make one for the cluster alone.
  ssh_private_key: ~/.ssh/repertory-cluster

# One by one, since `ray up` reads all of a mounted folder, a .venv too, whatever rsync leaves out.
file_mounts:
  ~/repertory-source/pyproject.toml: pyproject.toml
  ~/repertory-source/constraints.txt: constraints.txt
  ~/repertory-source/README.md: README.md
  ~/repertory-source/repertory: repertory
  ~/repertory-source/learner: learner
  ~/repertory-source/actors: actors
  ~/repertory-source/replay_server: replay_server
  ~/repertory-source/protos: protos
  ~/repertory-source/deploy: deploy
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - python3 -m venv ~/repertory-venv
  - cd ~/repertory-source && ~/repertory-venv/bin/pip install -c constraints.txt ".[mujoco]"
  # `ray submit` runs `python` from a login shell.
  - grep -q repertory-venv ~/.bashrc || echo 'export PATH=~/repertory-venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Ray's own calls carry the weights and the run's settings. This turns its TLS on.
  - &tls >-
    ray get-auth-token | repertory ray-tls &&
    (grep -q ray/tls/env ~/.bashrc || echo 'source ~/.ray/tls/env' >> ~/.bashrc)
  # The second autoscaler may stop adding the workers of a `local` provider.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - *tls
  - ray start --address=$RAY_HEAD_IP:6379
