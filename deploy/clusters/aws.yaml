# A stable head for the driver and replay, a GPU node for the learner, and spot nodes for actors.
# Run `ray up` on this file from Repertory's checkout, and train with deploy/placement.yaml.
cluster_name: repertory
max_workers: 21
idle_timeout_minutes: 2
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: stable
available_node_types:
  stable:
    labels: {role: stable}
    resources: {}
    node_config:
      InstanceType: r6i.2xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    labels: {role: learner}
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      InstanceType: g5.xlarge
      BlockDeviceMappings: *disk
  spot:
    labels: {role: actor}
    min_workers: 0
    max_workers: 20
    resources: {}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

file_mounts:
  ~/repertory-source: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - cd ~/repertory-source && pip install -c constraints.txt ".[mujoco]" nvidia-ml-py
head_setup_commands:
  - pip install boto3 s3fs
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
