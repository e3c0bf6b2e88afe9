# Machines that you can reach by ssh, each with Python 3.11 or newer, venv and rsync.
# Fill in `provider` and `auth`, and run `ray up` on this file from Repertory's checkout.
cluster_name: repertory
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/repertory-source: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/repertory-venv
  - cd ~/repertory-source && ~/repertory-venv/bin/pip install -c constraints.txt ".[mujoco]"
  # `ray submit` runs `python` from a login shell.
  - grep -q repertory-venv ~/.bashrc || echo 'export PATH=~/repertory-venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # The second autoscaler may stop adding the workers of a `local` provider.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
