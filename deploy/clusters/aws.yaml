# A stable head for the driver and shards, a GPU node for the learner, and spot nodes for actors.
# Fill in `ImageId`, install the `aws` extra, and run `ray up` on this file from Repertory's
# checkout. Train with deploy/placement.yaml, and with checkpoint.mirror on S3: `ray down` deletes
# the head's disk.
cluster_name: repertory
max_workers: 21
idle_timeout_minutes: 2
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: stable
available_node_types:
  stable:
    labels: {role: stable}
    resources: {}
    node_config:
      InstanceType: r6i.2xlarge
      # PyPI's torch needs NVIDIA's driver 580, which Ray's default image lacks. This prints an id:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
      #   /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # All nodes use it, so that they have the same Python.
      ImageId: &image ami-FILL-IN
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    labels: {role: learner}
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  spot:
    labels: {role: actor}
    min_workers: 0
    max_workers: 20
    resources: {}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk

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
  - sudo apt-get update -q && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  - /usr/bin/python3 -m venv ~/repertory-venv
  - >-
    cd ~/repertory-source &&
    ~/repertory-venv/bin/pip install -c constraints.txt ".[mujoco,aws]" nvidia-ml-py
  # `ray submit` runs `python` from a login shell.
  - grep -q repertory-venv ~/.bashrc || echo 'export PATH=~/repertory-venv/bin:$PATH' >> ~/.bashrc
# Ray's own would install another boto3.
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # Ray's own calls carry the weights and the run's settings. This turns its TLS on.
  - &tls >-
    ray get-auth-token | repertory ray-tls &&
    (grep -q ray/tls/env ~/.bashrc || echo 'source ~/.ray/tls/env' >> ~/.bashrc)
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - *tls
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
